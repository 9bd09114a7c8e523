"""The command line. Each module in `commands` is one command."""

import atexit
import gc
import pkgutil
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from layerdiff.cli import commands
from layerdiff.cli.failure import exiting_on_signals, guarded, replace_closed_streams


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"layerdiff {version('layerdiff')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find where an LLM inference engine computes something wrong, and why.

    Exit status: 0 agrees, 1 diverges, 2 bad input or usage, 3 inconclusive.
    """


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_root)
    for module in pkgutil.iter_modules(commands.__path__):
        loaded = import_module(f"{commands.__name__}.{module.name}")
        app.command(module.name, cls=getattr(loaded, "PARSER", None))(guarded(loaded.command))
    return app


@guarded
def main(arguments: Sequence[str] | None = None) -> None:
    # Imports make many objects and little garbage. Searching them, now and at exit, is a tenth of a small check.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    replace_closed_streams()
    # NaN and overflow in a trace belong in the report, and NumPy's remarks on them would look like a failure.
    warnings.filterwarnings("ignore", "(overflow|invalid value|divide by zero) encountered", RuntimeWarning)
    with exiting_on_signals():
        build_app()(arguments, prog_name="layerdiff")
