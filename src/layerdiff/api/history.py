"""Follow an investigation across saved reports."""

import os

from layerdiff.analysis.record.history import make_history
from layerdiff.errors import InputError
from layerdiff.finding import Provenance, Report
from layerdiff.report.files import ReportPaths, check_report_paths, read_report, write_whole
from layerdiff.report.history import History, read_time


def history(*reports: str | os.PathLike[str] | Report, report: ReportPaths = None) -> History:
    """The timeline of JSON `reports`, with what they ruled out and left untested. `report` names `.md` files to write.

    Reports go in order of their time, or as given if any has none. Raises InputError on bad input.
    """
    paths = check_report_paths(report, [".md"])
    if not reports:
        raise InputError("No reports were given. Pass the .json files that check --report wrote.")
    named = [
        (f"report {number}", each) if isinstance(each, Report) else (os.fspath(each), read_report(each))
        for number, each in enumerate(reports, 1)
    ]
    times = [time for _, each in named if (time := read_time((each.provenance or Provenance()).time))]
    if len(times) == len(named):
        named = [named[index] for index in sorted(range(len(named)), key=times.__getitem__)]
    record = make_history(named)
    for path in paths:
        write_whole(path, record.to_markdown())
    return record
