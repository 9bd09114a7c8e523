"""The report as the Python functions return it."""

from dataclasses import fields
from typing import Self

from layerdiff.finding import Report
from layerdiff.report.files import ReportPaths, save_reports
from layerdiff.report.html import to_html
from layerdiff.report.json_format import to_json
from layerdiff.report.markdown import to_markdown
from layerdiff.report.terminal import tables_to_text, to_text
from layerdiff.report.text import printable
from layerdiff.report.trace_results import DiffReport, Listing


class Result(Report):
    """A report that can render itself."""

    @classmethod
    def of(cls, report: Report) -> Self:
        return cls(**{each.name: getattr(report, each.name) for each in fields(cls)})

    def __str__(self) -> str:
        return to_text(self)

    def __repr__(self) -> str:
        """A notebook or a failed assertion shows it, and the table of nodes would bury the verdict."""
        return str(self)

    def to_json(self) -> str:
        return to_json(self)

    def to_markdown(self) -> str:
        return to_markdown(self)

    def to_html(self) -> str:
        return to_html(self)

    def save(self, paths: ReportPaths) -> None:
        """Write one or more `.json`, `.md` or `.html` files."""
        save_reports(self, paths)


class DiffResult(Result, DiffReport):
    def __str__(self) -> str:
        return f"{to_text(self)}\n\n{tables_to_text(self)}"


class ShowResult(Result, Listing):
    def __str__(self) -> str:
        # The report's first line is a verdict, and a listing has none.
        remarks = to_text(self).partition("\n\n")[2]
        return f"{printable(self.summary)}\n\n{tables_to_text(self)}\n\n{remarks}".rstrip()
