"""The report as the Python functions return it."""

from dataclasses import fields
from typing import Self

from layerdiff.finding import Report
from layerdiff.report.files import ReportPaths, save_reports
from layerdiff.report.html import to_html
from layerdiff.report.json_format import to_json
from layerdiff.report.markdown import to_markdown
from layerdiff.report.terminal import to_text


class Result(Report):
    """A report that can render itself."""

    @classmethod
    def of(cls, report: Report) -> Self:
        return cls(**{each.name: getattr(report, each.name) for each in fields(Report)})

    def __str__(self) -> str:
        return to_text(self)

    # A notebook or a failed assertion shows the repr, and the table of nodes would bury the verdict.
    __repr__ = __str__

    def to_json(self) -> str:
        return to_json(self)

    def to_markdown(self) -> str:
        return to_markdown(self)

    def to_html(self) -> str:
        return to_html(self)

    def save(self, paths: ReportPaths) -> None:
        """Write one or more `.json`, `.md` or `.html` files."""
        save_reports(self, paths)
