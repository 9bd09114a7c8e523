"""Turns exceptions into exit statuses. Status 1 means that the engine diverges, so no failure may end with it."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, TextIO

import click

from layerdiff.errors import InputError
from layerdiff.report.text import printable

BAD_INPUT = 2
INTERNAL_ERROR = 70  # EX_SOFTWARE
INTERRUPTED = 130
BROKEN_PIPE = 141

_ENDING = ("SIGTERM", "SIGHUP", "SIGQUIT")
_LONGEST_MESSAGE = 2000  # it may quote a file


@contextmanager
def exiting_on_failure() -> Iterator[None]:
    try:
        yield
    except SystemExit:
        raise
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.UsageError as error:
        error.show()
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        _silence(sys.stdout)
        sys.exit(BROKEN_PIPE)
    except InputError as error:
        _fail(str(error), BAD_INPUT)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        _fail(f"{cause}. Check the path, its permissions and the free space.", BAD_INPUT)
    except MemoryError:
        _fail("Out of memory. Use a shorter input, or record fewer tensors.", BAD_INPUT)
    except BaseException:  # a panic in a library is no Exception
        message = "layerdiff itself failed, which says nothing about the engine. Please report this."
        _fail(message, INTERNAL_ERROR, traceback.format_exc())


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Makes a request to end unwind as Ctrl-C does, so that drafts are removed and child processes stopped."""
    # A signal that is ignored, as under nohup, stays so.
    handled = [each for each in signal.Signals if each.name in _ENDING and signal.getsignal(each) is signal.SIG_DFL]
    for each in handled:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in handled:
            signal.signal(each, signal.SIG_DFL)


def replace_closed_streams() -> None:
    """Python makes a stream None if the shell closed it, as `>&-` does."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (it stays open to the end)


@contextmanager
def reader_may_leave() -> Iterator[None]:
    """`| head` must change neither the files nor the status."""
    try:
        yield
    except BrokenPipeError:
        _silence(sys.stdout)


def _silence(stream: TextIO) -> None:
    """Keeps Python's last flush from failing too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _fail(message: str, status: int, details: str = "") -> NoReturn:
    text = f"{details}error: {printable(message):.{_LONGEST_MESSAGE}}\n"
    for stream, rest in ((sys.stdout, ""), (sys.stderr, text)):
        try:
            print(rest, end="", file=stream, flush=True)
        except OSError:
            _silence(stream)
    sys.exit(status)
