"""Report files, whose suffix says their format."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from layerdiff.errors import InputError
from layerdiff.finding import Report
from layerdiff.report.json_format import from_json, to_json
from layerdiff.report.markdown import to_markdown

ReportPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None

_RENDERERS: dict[str, Callable[[Report], str]] = {".json": to_json, ".md": to_markdown}


def check_report_paths(paths: ReportPaths) -> list[Path]:
    """Refuse, before any long work, what could not be written after it."""
    listed = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())]
    for path in listed:
        if path.suffix.lower() not in _RENDERERS:
            raise InputError(f"Cannot tell the report format of {path}. End its name with {' or '.join(_RENDERERS)}.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"The report {path} cannot be written. Name a file in a folder that you may write to.")
    return listed


def save_reports(report: Report, paths: ReportPaths) -> None:
    """Each file appears whole or not at all."""
    for path in check_report_paths(paths):
        text = _RENDERERS[path.suffix.lower()](report)
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".layerdiff-{os.getpid()}.tmp")
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def read_report(path: str | os.PathLike[str]) -> Report:
    """Read a JSON report back."""
    if not Path(path).is_file():
        raise InputError(f"The report {path} does not exist. Check the path.")
    return from_json(Path(path).read_bytes(), str(path))
