"""Child processes that do not outlive their work, and neither do the processes that they start."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

_GRACE = 2.0  # seconds in which a launcher such as torchrun or docker can stop its workers
_SET_PARENT_DEATH_SIGNAL = 1


@contextmanager
def running(arguments: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs the block beside the process, then waits for it. `options` are those of `subprocess.Popen`."""
    if sys.platform == "linux":  # SIGKILL gives us no chance to stop it, but the kernel can
        options["preexec_fn"] = partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    with ExitStack() as stack:
        with _signals_put_off():  # one that came between the start and the guard would leave the process running
            process = stack.enter_context(_guarded(subprocess.Popen(arguments, start_new_session=True, **options)))
        yield process


@contextmanager
def _signals_put_off() -> Iterator[None]:
    caught: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    handled = [each for each in signal.valid_signals() if in_main_thread and callable(signal.getsignal(each))]
    handlers = {each: signal.signal(each, lambda number, _: caught.append(number)) for each in handled}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in caught:
            signal.raise_signal(number)


@contextmanager
def _guarded(process: subprocess.Popen[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    with process:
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
