"""`layerdiff show`"""

from pathlib import Path
from typing import Annotated

import typer

from layerdiff.cli.output import ReportOption
from layerdiff.cli.trace_options import NamesOption
from layerdiff.report.terminal import print_text


def command(
    trace: Annotated[Path, typer.Argument(help="A trace, in any format.")],
    names: NamesOption = None,
    report: ReportOption = None,
) -> None:
    """List a trace's tensors: names, shapes, types, statistics, NaN and overflow."""
    from layerdiff.api.show import show

    print_text(str(show(trace, names=names, report=report)))
