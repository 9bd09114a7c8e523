"""Child processes that do not outlive their work, and neither do the processes that they start."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

_GRACE = 2.0  # seconds in which a launcher such as torchrun or docker can stop its workers


@contextmanager
def running(arguments: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs the block beside the process, then waits for it. `options` are those of `subprocess.Popen`."""
    with subprocess.Popen(arguments, start_new_session=True, **options) as process:
        try:
            yield process
            process.wait()
        except BaseException:
            _stop(process, by_force=False)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
            raise
        finally:
            _stop(process, by_force=True)
            process.wait()


def _stop(process: subprocess.Popen[bytes], by_force: bool) -> None:
    with suppress(ProcessLookupError, PermissionError):  # what Linux and macOS say once all of them have ended
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL if by_force else signal.SIGTERM)
