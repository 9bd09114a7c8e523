"""`layerdiff show`"""

from typing import Any

import click

from layerdiff.cli.options import NAMES
from layerdiff.cli.output import REPORT
from layerdiff.report.terminal import print_text


@click.command()
@click.argument("trace")
@NAMES
@REPORT
def command(**options: Any) -> None:
    """List a trace's tensors: names, shapes, types, statistics, NaN and overflow."""
    from layerdiff.api.show import show

    print_text(str(show(**options)))
