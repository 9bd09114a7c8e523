"""`layerdiff history`"""

from pathlib import Path
from typing import Annotated

import typer

from layerdiff.report.terminal import output_width, print_text


def command(
    reports: Annotated[list[Path], typer.Argument(metavar="REPORT...", help="JSON reports, in any order.")],
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    report: Annotated[
        list[Path] | None, typer.Option("--report", metavar="FILE.md", help="Also write it as Markdown.")
    ] = None,
) -> None:
    """Follow an investigation: what each change fixed or broke, what is ruled out, and what is not tested yet."""
    from layerdiff.api.history import history

    record = history(*reports, report=report)
    print_text(record.to_markdown().rstrip() if markdown else record.to_text(output_width()))
