"""Compare traces with each other, with no model."""

from layerdiff.analysis.diff.comparing import diff_traces
from layerdiff.analysis.diff.limits import precision_named
from layerdiff.analysis.diff.measuring import Tolerance
from layerdiff.errors import InputError
from layerdiff.progress import Progress, silent
from layerdiff.report.files import ReportPaths, check_report_paths
from layerdiff.report.result import DiffResult
from layerdiff.trace.ranks import first_rank
from layerdiff.trace.reading import TraceSource, read_trace
from layerdiff.trace.renaming import Names, rename


def diff(
    *traces: TraceSource,
    atol: float | None = None,
    rtol: float | None = None,
    precision: str | None = None,
    names: Names = None,
    report: ReportPaths = None,
    progress: Progress = silent,
) -> DiffResult:
    """Compare two traces, or find the odd one out among more. The arguments are the options of `layerdiff diff`."""
    paths = check_report_paths(report, inputs=traces)
    tolerance = None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)
    if tolerance and not (tolerance.absolute >= 0 and tolerance.relative >= 0):
        raise InputError("--atol and --rtol cannot be negative or NaN. Give numbers such as 1e-5.")
    if tolerance and precision:
        raise InputError("--precision has no effect under fixed limits. Give it, or --atol and --rtol.")
    level = None if precision is None else precision_named(precision)
    result = DiffResult.of(
        diff_traces(rename([first_rank(read_trace(each)) for each in traces], names), level, tolerance, progress)
    )
    result.save(paths)
    return result
