"""Report files, whose suffix says their format."""

import os
from collections.abc import Callable, Collection, Iterable
from copy import copy
from pathlib import Path

from layerdiff.drafts import drafted, may_create
from layerdiff.errors import InputError
from layerdiff.finding import Report
from layerdiff.report.html import to_html
from layerdiff.report.json_format import from_json, to_json
from layerdiff.report.markdown import to_markdown
from layerdiff.report.provenance import stamp
from layerdiff.untrusted import read_whole, user_path

ReportPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None

_RENDERERS: dict[str, Callable[[Report], str]] = {".json": to_json, ".md": to_markdown, ".html": to_html}


def check_report_paths(
    paths: ReportPaths, suffixes: Collection[str] = tuple(_RENDERERS), inputs: Iterable[object] = ()
) -> list[Path]:
    """Refuse, before any long work, what could not be written after it, or would replace one of the `inputs`."""
    sources = {os.path.realpath(user_path(each)) for each in inputs if isinstance(each, str | os.PathLike)}
    listed = [user_path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())]
    for path in listed:
        if path.suffix.lower() not in suffixes:
            raise InputError(f"Cannot tell the report format of {path}. End its name with {' or '.join(suffixes)}.")
        if (path.exists() and not path.is_file()) or not may_create(path):
            raise InputError(f"The report {path} cannot be written. Name a file in a folder that you may write to.")
        if os.path.realpath(path) in sources:
            raise InputError(f"The report {path} would replace the trace of that name. Name another file.")
    return listed


def needs_detail(paths: ReportPaths) -> bool:
    return any(path.suffix.lower() == ".html" for path in check_report_paths(paths))


def save_reports(report: Report, paths: ReportPaths) -> None:
    report = copy(report)
    report.provenance = report.provenance or stamp()
    for path in check_report_paths(paths):
        write_whole(path, _RENDERERS[path.suffix.lower()](report))


def write_whole(path: Path, text: str) -> None:
    with drafted(Path(os.path.realpath(path))) as draft:
        # A file name that is not UTF-8, or an escape in someone's JSON, can hold half a surrogate pair.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_report(path: str | os.PathLike[str]) -> Report:
    """Read a JSON report back."""
    file = user_path(path)
    if not file.is_file():
        problem = "is not a file" if file.exists() else "does not exist"
        raise InputError(f"The report {path} {problem}. Pass a .json file from --report.")
    return from_json(read_whole(file), str(path))
