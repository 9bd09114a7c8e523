"""List what a trace holds."""

from layerdiff.analysis.diff.listing import list_trace
from layerdiff.report.files import ReportPaths, check_report_paths
from layerdiff.report.result import ShowResult
from layerdiff.trace.reading import TraceSource, read_trace
from layerdiff.trace.renaming import Names, rename


def show(trace: TraceSource, *, names: Names = None, report: ReportPaths = None) -> ShowResult:
    """Each tensor's name, node, type, shape and statistics, and any faults of the capture that need no model."""
    paths = check_report_paths(report, inputs=[trace])
    result = ShowResult.of(list_trace(*rename([read_trace(trace)], names)))
    result.save(paths)
    return result
