"""Judges an engine's run without capture, since capture can break up a fused kernel and so hide its fault."""

from collections.abc import Callable
from dataclasses import replace

from layerdiff.dialects.uncaptured import uncaptured_run
from layerdiff.finding import Report
from layerdiff.trace.trace import Trace


def check_both_runs(trace: Trace, check: Callable[[Trace], Report]) -> Report:
    """The report of `check` on a trace, and on its run without capture if it holds one that came out differently."""
    report = check(trace)
    uncaptured = uncaptured_run(trace)
    if uncaptured is None:
        return report
    if any(finding.source == "engine" for finding in report.findings):
        return replace(report, gaps=["The run without capture: these faults would drown any other.", *report.gaps])
    second = check(uncaptured)
    if not second.findings:
        note = "The run without capture was judged from its logits alone, and agrees with the model."
        if second.verdict == "agrees":
            return replace(report, notes=[*report.notes, note])
        gaps = ["The run without capture: its logits could not be judged.", *report.gaps]
        return replace(report, verdict="diverges" if report.findings else "inconclusive", gaps=gaps)
    next_step = (
        "Every operation agrees when run alone, so look at fused kernels and at the reuse of graphs and buffers."
    )
    hidden = [
        replace(finding, title=f"Only without capture: {finding.title}", next_step=next_step)
        for finding in second.findings
    ]
    nodes = [node for node in report.nodes if node.name != "logits"] + second.nodes
    return replace(report, verdict="diverges", findings=report.findings + hidden, nodes=nodes)
