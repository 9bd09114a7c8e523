"""The command line. Each module in `commands` is one command."""

import atexit
import gc
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import click

from layerdiff.cli import commands
from layerdiff.cli.failure import exiting_on_failure, exiting_on_signals, replace_closed_streams


class _Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in (names := self.list_commands(ctx)):
            raise click.exceptions.NoSuchCommand(cmd_name, possibilities=names, ctx=ctx)
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"max_content_width": 120})
@click.version_option(package_name="layerdiff", message="%(prog)s %(version)s", help="Print the version.")
def _root() -> None:
    """Find where an LLM inference engine computes something wrong, and why.

    Exit status: 0 agrees, 1 diverges, 2 bad input or usage, 3 inconclusive.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    # Imports make many objects and little garbage. Searching them, now and at exit, is a tenth of a small check.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    replace_closed_streams()
    # NaN and overflow in a trace belong in the report, and NumPy's remarks on them would look like a failure.
    warnings.filterwarnings("ignore", "(overflow|invalid value|divide by zero) encountered", RuntimeWarning)
    words = list(sys.argv[1:] if arguments is None else arguments)
    # Click's own `main` would end with status 1 on Ctrl-C and on a closed pipe.
    with exiting_on_failure(), exiting_on_signals(), _root.make_context("layerdiff", words) as context:
        _root.invoke(context)
    sys.exit(0)
