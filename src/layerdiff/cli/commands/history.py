"""`layerdiff history`"""

import click

from layerdiff.report.terminal import output_width, print_text


@click.command()
@click.argument("reports", nargs=-1, required=True, metavar="REPORT.json...")
@click.option("--markdown", is_flag=True, help="Print Markdown.")
@click.option("--report", metavar="FILE.md", multiple=True, help="Also write it as Markdown.")
def command(reports: tuple[str, ...], markdown: bool, report: tuple[str, ...]) -> None:
    """Follow an investigation: what each change fixed or broke, what is ruled out, and what is not tested yet."""
    from layerdiff.api.history import history

    record = history(*reports, report=report)
    print_text(record.to_markdown().rstrip() if markdown else record.to_text(output_width()))
