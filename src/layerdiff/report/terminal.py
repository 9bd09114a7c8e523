"""The report on one screen. The files hold what does not fit."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator

from layerdiff.finding import Report
from layerdiff.report.explanation import describe_change, explain, headline, marked_title, progress_made
from layerdiff.report.text import counted, printable

_STYLES = {"agrees": "1;32", "diverges": "1;31", "inconclusive": "1;33", "title": "1", "label": "2"}
_FULL_FINDINGS, _LISTED_FINDINGS, _LISTED_REMARKS = 5, 12, 5
_WIDEST = 120


def print_report(report: Report) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print_text(to_text(report, output_width(), colour))


def output_width() -> int | None:
    return min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else None


def wrapped(text: str, indent: int, width: int | None) -> list[str]:
    """The lines of a text that starts `indent` columns in."""
    text = printable(text)
    return textwrap.wrap(text, max(width - indent, 20), break_on_hyphens=False) if width else [text]


def print_text(text: str) -> None:
    """A character that the output's encoding lacks must not cost the user the report."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def to_text(report: Report, width: int | None = None, colour: bool = False) -> str:
    """Without a width no line is broken, so that a piped report can be searched."""

    def paint(text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and style else text

    def entry(lead: str, text: str, lead_style: str = "label", style: str = "") -> str:
        lines = wrapped(text, len(lead), width)
        return paint(lead, lead_style) + f"\n{' ' * len(lead)}".join(paint(line, style) for line in lines)

    def remarks(label: str, texts: list[str]) -> Iterator[str]:
        shown = texts if len(texts) <= _LISTED_REMARKS + 1 else texts[:_LISTED_REMARKS]
        if len(shown) < len(texts):
            shown.append(f"and {len(texts) - len(shown)} more, which --report FILE.md lists")
        for index, text in enumerate(shown):
            yield entry(f"{'' if index else label:<12}", text)

    blocks = [[entry(f"{report.verdict.upper()}  ", headline(report), report.verdict)]]
    if report.baseline:
        blocks.append([entry("", f"Since {report.baseline.name}: {progress_made(report.baseline.changes)}", "")])
        # The titles below already mark what is still there.
        news = [each for each in report.baseline.changes if each.state != "still there" or each.caveat][
            :_LISTED_FINDINGS
        ]
        blocks[-1] += [entry(f"   {each.state:<12}", describe_change(each)) for each in news]
    for number, finding in enumerate(report.findings[:_LISTED_FINDINGS], 1):
        title = entry(f"{number}. ", marked_title(finding), "title", "title")
        if number <= _FULL_FINDINGS:
            blocks.append([title, *(entry(f"   {label:<7} ", text) for label, text in explain(finding, report))])
        elif number == _FULL_FINDINGS + 1:
            blocks.append([title])
        else:
            blocks[-1].append(title)
    if len(report.findings) > _FULL_FINDINGS:
        rest = counted(len(report.findings) - _FULL_FINDINGS, "fault")
        blocks[-1].append(f"--report FILE.md has the details of the last {rest}.")
    blocks.append([*remarks("Note", report.notes), *remarks("Not checked", report.gaps)])
    return "\n\n".join("\n".join(block) for block in blocks if block)
