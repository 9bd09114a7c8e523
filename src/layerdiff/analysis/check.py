"""Checks a trace against a model."""

from layerdiff.analysis.binding import bind
from layerdiff.analysis.formats_in_use import learn_precision
from layerdiff.analysis.replay import Replay
from layerdiff.analysis.table import node_table
from layerdiff.finding import Finding, Report
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.progress import Progress, silent
from layerdiff.trace.trace import Trace


def check_trace(
    trace: Trace,
    model: Model,
    *,
    run: Run | None = None,
    precision: str | None = None,
    budget: float | None = None,
    crash: str = "",
    progress: Progress = silent,
) -> Report:
    binding = bind(trace, model, run)
    allowed = learn_precision(binding, model, precision or trace.metadata.get("precision"))
    replay = Replay(model.graph, model.store, binding.run, binding.observed, allowed)
    results = replay.judge(binding.observed)
    roles: dict[str, list[str]] = {}
    for name, each in results.items():
        if each.fails:
            roles.setdefault(model.graph[name].role, []).append(name)
    findings = [
        Finding(f"{role} is wrong", nodes=names, error=results[names[0]].error, noise=results[names[0]].noise)
        for role, names in roles.items()
    ]
    return Report(
        "diverges" if findings else "inconclusive" if crash or results.keys() <= {"embed"} else "agrees",
        f"{len(results)} tensors checked at {allowed}",
        findings,
        nodes=node_table(binding.observed, results, set()),
        model=model.name,
        precision=str(allowed),
        tokens=binding.run.tokens.tolist(),
        calls=binding.run.call_lengths.tolist(),
    )
