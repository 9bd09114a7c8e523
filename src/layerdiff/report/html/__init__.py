"""The report as one page that needs no network."""

from layerdiff.finding import Report


def to_html(report: Report) -> str:
    from layerdiff.report.html.page import render  # Jinja takes as long to import as a small check takes to run

    return render(report)
