"""What the commands share: the `--report` option, the progress bar, and the way a report ends a command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import click

from layerdiff.cli.failure import reader_may_leave
from layerdiff.finding import Report
from layerdiff.progress import Progress, silent
from layerdiff.report.files import check_report_paths, save_reports
from layerdiff.report.terminal import print_report
from layerdiff.report.text import printable

REPORT = click.option(
    "--report",
    metavar="FILE",
    multiple=True,
    callback=lambda context, option, paths: check_report_paths(paths),
    help="Also write a .json, .md or .html report. Repeatable.",
)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Shows progress on stderr if that is a terminal, and leaves nothing behind."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich import console, progress

    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn(20)
    with progress.Progress(
        progress.SpinnerColumn(),
        *columns,
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("Loading", total=100)
        # Rich stops the clock of a task that once reached its total.
        yield lambda activity, share: bar.update(task, description=printable(activity), completed=min(share * 100, 99))


def finish(report: Report, paths: Sequence[Path], status: int | None = None) -> NoReturn:
    """Print the report, write its files and exit, by default with its verdict's status."""
    try:
        with reader_may_leave():
            print_report(report)
    finally:
        save_reports(report, paths)
    sys.exit(report.exit_status if status is None else status)


def announce_fault(planted: str) -> None:
    if planted:
        print(printable(f"Planted {planted}"), file=sys.stderr)
