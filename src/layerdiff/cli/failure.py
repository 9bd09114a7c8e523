"""Turns exceptions into exit statuses. Status 1 means that the engine diverges, so no failure may end with it."""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

import typer

from layerdiff.errors import InputError
from layerdiff.report.text import printable

BAD_INPUT = 2
INTERNAL_ERROR = 70  # EX_SOFTWARE
INTERRUPTED = 130
BROKEN_PIPE = 141

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def guarded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except (typer.Exit, typer.BadParameter):
            raise
        except (KeyboardInterrupt, typer.Abort):
            sys.exit(INTERRUPTED)
        except BrokenPipeError:
            silence_stdout()
            sys.exit(BROKEN_PIPE)
        except InputError as error:
            _fail(str(error), BAD_INPUT)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            _fail(f"{cause}. Check the path, its permissions and the free space.", BAD_INPUT)
        except MemoryError:
            _fail("Out of memory. Use a shorter input, or record fewer tensors.", BAD_INPUT)
        except Exception:
            traceback.print_exc()
            _fail("layerdiff itself failed, which says nothing about the engine. Please report this.", INTERNAL_ERROR)

    return run


def silence_stdout() -> None:
    """After the reader has gone, keep Python's last flush from failing too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, status: int) -> NoReturn:
    print("error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(status)
