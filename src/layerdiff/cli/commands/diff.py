"""`layerdiff diff`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from layerdiff.cli.failure import reader_may_leave
from layerdiff.cli.output import ReportOption, progress_bar
from layerdiff.cli.trace_options import NamesOption
from layerdiff.report.terminal import print_report, print_text, tables_to_text


def command(
    traces: Annotated[list[Path], typer.Argument(metavar="A B [C...]", help="Traces, in any format.")],
    atol: Annotated[float | None, typer.Option(help="A fixed limit: |A - B| <= atol + rtol * |B|.")] = None,
    rtol: Annotated[float | None, typer.Option(help="The relative part of that limit.")] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The coarser side's type, if the values mislead: f16, bf16, q8…")
    ] = None,
    names: NamesOption = None,
    whole: Annotated[bool, typer.Option("--all", help="List every tensor.")] = False,
    report: ReportOption = None,
) -> None:
    """Find where two traces first diverge, or the odd one out among several. Needs no model."""
    from layerdiff.api.diff import diff

    with progress_bar() as progress:
        result = diff(*traces, atol=atol, rtol=rtol, precision=precision, names=names, report=report, progress=progress)
    with reader_may_leave():
        print_report(result)
        print_text(f"\n{tables_to_text(result, whole)}")
    sys.exit(result.exit_status)
