"""`layerdiff diff`"""

import sys
from typing import Any

import click

from layerdiff.cli.failure import reader_may_leave
from layerdiff.cli.options import NAMES
from layerdiff.cli.output import REPORT, progress_bar
from layerdiff.report.terminal import print_report, print_text, tables_to_text


@click.command()
@click.argument("traces", nargs=-1, required=True, metavar="A B [C...]")
@click.option("--atol", type=float, help="A fixed limit: |A - B| <= atol + rtol * |B|.")
@click.option("--rtol", type=float, help="The relative part of that limit.")
@click.option("--precision", metavar="TYPE", help="The coarser side's type, if the values mislead: f16, bf16, q8…")
@NAMES
@click.option("--all", "whole", is_flag=True, help="List every tensor.")
@REPORT
def command(traces: tuple[str, ...], whole: bool, **options: Any) -> None:
    """Find where two traces first diverge, or the odd one out among several. Needs no model."""
    from layerdiff.api.diff import diff

    with progress_bar() as progress:
        result = diff(*traces, progress=progress, **options)
    with reader_may_leave():
        print_report(result)
        print_text(f"\n{tables_to_text(result, whole)}")
    sys.exit(result.exit_status)
