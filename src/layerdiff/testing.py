"""Parity as a test: check an engine, and fail with the short report."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layerdiff.api.check import check
from layerdiff.errors import InputError
from layerdiff.inputs.given import Tokens, read_input
from layerdiff.models.model import ModelSource, load_model
from layerdiff.report.files import ReportPaths, check_report_paths
from layerdiff.report.result import Result
from layerdiff.trace.reading import TraceSource, read_trace
from layerdiff.trace.recorder import Recorder

FORMATS = (".html", ".json", ".md")


def assert_agrees(
    trace: TraceSource | None = None,
    model: ModelSource | None = None,
    *,
    report: ReportPaths = None,
    report_on_failure: ReportPaths = None,
    **options: Any,
) -> Result:
    """`layerdiff.check`, which raises AssertionError unless the verdict is `agrees`.

    `report` is written always, and `report_on_failure` only then. With neither, a failure goes to a temporary folder.
    """
    __tracebackhide__ = True
    always, on_failure = check_report_paths(report), check_report_paths(report_on_failure)
    result = check(trace, model, report=always, **{"detail": "failing", **options})
    if result.verdict == "agrees":
        return result
    if not always and not on_failure:
        folder = Path(tempfile.mkdtemp(prefix="layerdiff-"))
        on_failure = [folder / f"report{suffix}" for suffix in FORMATS]
    result.save(on_failure)
    raise AssertionError(f"{result}\n\nFull report: {', '.join(str(path) for path in (*always, *on_failure))}")


class Recording(Recorder):
    """A recorder that knows what the engine should run."""

    def __init__(self, path: Path, calls: list[list[int]]) -> None:
        super().__init__(path)
        self.calls = calls
        """The token ids of each forward call."""
        self.result: Result | None = None
        """The report, once the block has ended."""


@contextmanager
def recording(
    model: ModelSource, *, tokens: Tokens = None, prompt: str | None = None, length: int | None = None, **options: Any
) -> Iterator[Recording]:
    """Record a run in the block, and `assert_agrees` at its end. The trace is then deleted."""
    __tracebackhide__ = True
    loaded = load_model(model, **{name: options[name] for name in ("original", "trust_remote_code") if name in options})
    calls = read_input(loaded, tokens, prompt, length).run_or_default(loaded).as_calls()
    with tempfile.TemporaryDirectory(prefix="layerdiff-", ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "trace"
        with Recording(path, calls) as run:
            yield run
        trace = read_trace(path)
        if not trace.records:
            raise InputError("Nothing was recorded. Call record(name, tensor) on the recorder inside the block.")
        has_input = trace.calls or any(each.name == "tokens" for each in trace.records)
        if tokens is None and prompt is None and not has_input:
            tokens = calls
        run.result = assert_agrees(trace, loaded, tokens=tokens, prompt=prompt, **options)
