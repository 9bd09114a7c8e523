"""The report on one screen. The files hold what does not fit."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerdiff.finding import Baseline, Report
from layerdiff.report.explanation import describe_change, explain, headline, marked_title, progress_made
from layerdiff.report.text import counted, printable
from layerdiff.report.trace_tables import Row, trace_tables

_VERDICT_STYLES = {"agrees": "bold green", "diverges": "bold red", "inconclusive": "bold yellow"}
_FULL_FINDINGS, _LISTED_FINDINGS, _LISTED_REMARKS = 5, 12, 5
_WIDEST = 120


@dataclass(frozen=True)
class Entry:
    """A text that hangs beside its lead. The styles are Rich's."""

    lead: str = ""
    text: str = ""
    lead_style: str = "dim"
    style: str = ""

    def body(self, width: int | None) -> str:
        """Without a width no line is broken, so that piped output can be searched."""
        text, indent = printable(self.text), len(self.lead)
        lines = textwrap.wrap(text, max(width - indent, 20), break_on_hyphens=False) if width else [text]
        return f"\n{' ' * indent}".join(lines)


def print_report(report: Report) -> None:
    print_text(_styled(report) if sys.stdout.isatty() else to_text(report))


def print_text(text: str) -> None:
    """A character that the output's encoding lacks must not cost the user the report."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def output_width() -> int | None:
    return min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else None


def laid_out(blocks: Sequence[Sequence[Entry]], width: int | None) -> str:
    return "\n\n".join("\n".join(each.lead + each.body(width) for each in block) for block in blocks)


def to_text(report: Report, width: int | None = None) -> str:
    return laid_out(_blocks(report), width)


def tables_to_text(report: Report, whole: bool = False) -> str:
    return "\n\n".join(f"{title}\n{_aligned(rows)}" for title, rows in trace_tables(report, whole))


def _styled(report: Report) -> str:
    from rich.console import Console
    from rich.text import Text

    console, width = Console(soft_wrap=True), output_width()
    with console.capture() as capture:
        for block in _blocks(report):
            for each in block:
                console.print(Text.assemble((each.lead, each.lead_style), (each.body(width), each.style)))
            console.line()
    return capture.get().rstrip("\n")


def _blocks(report: Report) -> list[list[Entry]]:
    blocks = [
        [Entry(f"{report.verdict.upper()}  ", headline(report), _VERDICT_STYLES[report.verdict])],
        _since(report.baseline) if report.baseline else [],
        *_findings(report),
        [*_remarks("Note", report.notes), *_remarks("Not checked", report.gaps)],
    ]
    return [block for block in blocks if block]


def _since(baseline: Baseline) -> list[Entry]:
    # The findings' titles already mark what is still there.
    news = [each for each in baseline.changes if each.state != "still there" or each.caveat]
    return [
        Entry(text=f"Since {baseline.name}: {progress_made(baseline.changes)}"),
        *(Entry(f"   {each.state:<12}", describe_change(each)) for each in news[:_LISTED_FINDINGS]),
    ]


def _findings(report: Report) -> Iterator[list[Entry]]:
    listed = report.findings[:_LISTED_FINDINGS]
    titles = [Entry(f"{number}. ", marked_title(each), "bold", "bold") for number, each in enumerate(listed, 1)]
    for title, finding in zip(titles[:_FULL_FINDINGS], listed, strict=False):
        yield [title, *(Entry(f"   {label:<7} ", text) for label, text in explain(finding, report))]
    if rest := report.findings[_FULL_FINDINGS:]:
        hint = f"--report FILE.md has the details of the last {counted(len(rest), 'fault')}."
        yield [*titles[_FULL_FINDINGS:], Entry(text=hint)]


def _remarks(label: str, texts: list[str]) -> list[Entry]:
    if len(texts) > _LISTED_REMARKS + 1:
        texts = [*texts[:_LISTED_REMARKS], f"and {len(texts) - _LISTED_REMARKS} more, which --report FILE.md lists"]
    return [Entry(f"{'' if index else label:<12}", text) for index, text in enumerate(texts)]


def _aligned(rows: Sequence[Row]) -> str:
    """Columns that hold nothing are left out."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns, strict=True))
