"""Runs a user's instrumented engine, and finds what it wrote."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from layerdiff.capturing.child import running
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.inputs.given import format_tokens
from layerdiff.progress import Progress
from layerdiff.trace.folder import is_trace_folder
from layerdiff.untrusted import user_path

Command = str | Sequence[str | os.PathLike[str]]

TRACE = "trace"
_LOG = "engine.log"
_SUFFIXES = (".npz", ".safetensors")
_TAIL_BYTES, _TAIL_LINES, _LINE_WIDTH = 8192, 3, 300


@dataclass(frozen=True)
class Outcome:
    trace: Path | None
    crash: str
    """How the engine died, if it did."""
    last_lines: list[str]
    """The end of what it printed."""


@contextmanager
def work_folder(keep: str | os.PathLike[str] | None) -> Iterator[Path]:
    """An empty folder for the trace and the log. What an earlier run left there must not be checked again."""
    if keep is None:
        with tempfile.TemporaryDirectory(prefix="layerdiff-", ignore_cleanup_errors=True) as name:
            yield Path(name)
        return
    folder = user_path(keep).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    entries = list(folder.iterdir())
    known = all(each.name in (_LOG, TRACE, *(TRACE + suffix for suffix in _SUFFIXES)) for each in entries)
    if entries and not (known and ((folder / _LOG).is_file() or is_trace_folder(folder / TRACE))):
        raise InputError(f"{folder} holds other files, so it was left alone. Give --keep a new or empty folder.")
    for each in entries:
        if each.is_dir() and not each.is_symlink():
            shutil.rmtree(each)
        else:
            each.unlink()
    yield folder


def run_command(command: Command, run: Run, folder: Path, progress: Progress) -> Outcome:
    """Its output goes to a log, where it cannot bury the report."""
    arguments = shlex.split(command) if isinstance(command, str) else [os.fspath(each) for each in command]
    if not arguments:
        raise InputError("The command is empty. Put the engine's command after --.")
    environment = os.environ | {"LAYERDIFF_TRACE": str(folder / TRACE), "LAYERDIFF_TOKENS": format_tokens(run)}
    progress(f"Running {Path(arguments[0]).name}", 0)
    with (folder / _LOG).open("w+b") as log:
        try:
            with running(arguments, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
                status = process.wait()
        except OSError as error:
            raise InputError(
                f"Cannot run {arguments[0]!r}: {error.strerror}. Give a program and its arguments as separate words."
            ) from None
        log.seek(max(log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        lines = [
            line.strip()[:_LINE_WIDTH] for line in log.read().decode(errors="replace").splitlines() if line.strip()
        ]
    return Outcome(_written(folder / TRACE), _crash(status), lines[-_TAIL_LINES:])


def _crash(status: int) -> str:
    if status < 0:
        return f"killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}" if status else ""


def _written(target: Path) -> Path | None:
    """Engines take the path for a folder, for a file's name or for its stem."""
    if is_trace_folder(target) or target.is_file():
        return target
    inside = list(target.iterdir()) if target.is_dir() else []
    archives = [each for each in (*target.parent.iterdir(), *inside) if each.suffix in _SUFFIXES]
    if len(archives) == 1:
        return archives[0]
    if archives and not inside:
        names = ", ".join(sorted(each.name for each in archives))
        raise InputError(f"The command wrote several traces ({names}). Write one file, or use layerdiff.Recorder.")
    return target if inside else None
