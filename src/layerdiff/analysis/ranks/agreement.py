"""Checks the joined nodes, and that the ranks agree on what each of them holds in full."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from layerdiff.analysis.check import Examination
from layerdiff.analysis.formats_in_use import learn_precision
from layerdiff.analysis.gaps import some
from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.observation import with_copies
from layerdiff.analysis.ranks.all_reduce import Unreduced, find_unreduced
from layerdiff.analysis.ranks.joining import Ranks
from layerdiff.analysis.replay import Replay
from layerdiff.analysis.table import node_table
from layerdiff.faults.described import DESCRIBED
from layerdiff.faults.wording import counted
from layerdiff.finding import Extent, Finding
from layerdiff.graph.node import Graph
from layerdiff.numerics.distance import distance

_DISAGREE = "Ranks that should hold the same values do not"

Examine = Callable[..., Examination]
"""Checks a trace of whole nodes, and takes the options `copies` and `rounding` of `examine`."""


def examine_ranks(ranks: Ranks, examine: Examine, precision: str | None) -> Examination:
    examination = _examine_copies(ranks, examine, precision)
    report, graph = examination.report, ranks.model.graph
    report.findings = [_unless_unreduced(finding, ranks, examination.imitation) for finding in report.findings]
    report.findings = [_by_rank(finding, ranks, examination.reference) for finding in report.findings]
    report.summary += f" · {len(ranks.numbers)} ranks"
    ways = {"joined": ranks.divided, "summed": ranks.summed}
    said = [f"{way}: {', '.join(_roles(names, graph))}" for way, names in ways.items() if names]
    report.notes.insert(0, f"The ranks' tensors were {'; '.join([*said, 'taken as copies: the rest'])}.")
    if ranks.left_out:
        report.gaps.append(f"Left out, because the ranks' parts do not make a node: {some(ranks.left_out)}.")
    if len(ranks.left_out) > len(report.nodes) and report.verdict == "agrees":
        report.verdict = "inconclusive"
        report.gaps.insert(0, "Most of the ranks' tensors could not be joined.")
    return examination


def _roles(names: Iterable[str], graph: Graph) -> list[str]:
    return list(dict.fromkeys(graph[name].role for name in names))


def _examine_copies(ranks: Ranks, examine: Examine, precision: str | None) -> Examination:
    if not (differing := ranks.differing):
        return examine(ranks.view())
    model, bindings = ranks.model, ranks.bindings()
    allowed = learn_precision(bindings[0], model, precision)
    views = [Replay(model.graph, model.store, each.run, each.observed, allowed) for each in bindings]
    differing = [name for name in differing if name in views[0].observed]
    copies = {name: [view.observed[name] for view in views] for name in differing}
    # Ranks that add up in another order drift apart, so only what their inputs' drift cannot explain is a fault.
    lenient = [replace(view, observed=with_copies(view.observed, copies)).judge(differing) for view in views]
    first = next((name for name in differing if _disagree(name, views, [each[name] for each in lenient])), None)
    if first is None:
        examination = examine(ranks.view(), copies=copies)
        examination.report.notes.append(
            f"The ranks' copies differ by rounding, which counts as noise in what reads them: {some(differing)}."
        )
        return examination

    # From here on each rank computes with values of its own, which joined nodes cannot stand for.
    order, parted = model.graph.order, differing[differing.index(first) :]
    results = [view.judge(parted) for view in views]
    failing = [first, *(name for name in parted[1:] if any(each[name].fails for each in results))]
    worst = max(range(len(views)), key=lambda index: results[index][first].excess)
    unreduced = find_unreduced(views, failing, differing, ranks.summed)
    stop = order[first] + (unreduced is None)
    later = {name for name in views[0].observed if order[name] >= stop} | {"token_probs", "next_token"}
    examination = examine(ranks.view(worst, without=later, by_node=True), copies=copies, rounding=allowed)
    report = examination.report
    report.verdict = "diverges"
    report.gaps = [gap for gap in report.gaps if not gap.startswith("Nothing ")]
    if unreduced:
        report.findings.append(_missing_all_reduce(unreduced, results[worst], model.graph))
        report.nodes += node_table(views[worst].observed, {name: results[worst][name] for name in unreduced.errors}, ())
        later -= unreduced.errors.keys()
    else:
        wrong = [number for number, each in zip(ranks.numbers, results, strict=True) if each[first].fails]
        own = next((finding for finding in report.findings if first in finding.nodes), None)
        if own is None:
            result = results[worst][first]
            own = Finding("", nodes=[first], evidence_node=first, error=result.error, noise=result.noise)
            report.findings.append(own)
        own.title = ": ".join(filter(None, (_DISAGREE, own.title[:1].lower() + own.title[1:])))
        own.scope = _on(own.scope, f"on {counted('rank', wrong)}", wrong)
    if unjudged := [name for name in views[0].observed if name in later]:
        report.gaps.insert(0, f"Not judged, because the ranks have parted ways at {first}: {some(unjudged)}.")
    return examination


def _disagree(name: str, views: Sequence[Replay], results: Sequence[Comparison]) -> bool:
    """Whether a copy is wrong, and not by an error that all the copies share."""
    if not any(result.fails for result in results):
        return False
    first, *others = (view.observed[name].load() for view in views)
    return not max(distance(each, first) for each in others) < 0.1 * max(result.error for result in results)


def _on(scope: Extent, where: str, ranks: list[int]) -> Extent:
    return replace(scope, text=", ".join(filter(None, (scope.text, where))), ranks=ranks)


def _missing_all_reduce(unreduced: Unreduced, results: dict[str, Comparison], graph: Graph) -> Finding:
    first = next(iter(unreduced.errors))
    layers = sorted({layer for name in unreduced.errors if (layer := graph[name].layer) is not None})
    everywhere = len(layers) in (0, graph.layers)
    detail = f"the one after {' and '.join(unreduced.roles)}"
    cause = DESCRIBED["missing_or_extra_op.all_reduce"].cause(detail, after=list(unreduced.roles))
    cause.operations, cause.error = list(unreduced.roles), unreduced.errors[first]
    where = f"in all {graph.layers} layers" if everywhere else f"in {counted('layer', layers)}"
    return Finding(
        cause.engine_does,
        nodes=list(unreduced.errors),
        causes=[cause],
        scope=Extent(where if layers else "", None if everywhere else layers),
        evidence_node=first,
        error=results[first].error,
        noise=results[first].noise,
    )


def _unless_unreduced(finding: Finding, ranks: Ranks, replay: Replay) -> Finding:
    """Where only shares were captured, a missing all-reduce leaves no copies that disagree."""
    if finding.proven or finding.scope.ranks or not set(ranks.divided).issuperset(finding.nodes or [""]):
        return finding
    unreduced = find_unreduced([replay] * len(ranks.numbers), finding.nodes, (), ranks.summed)
    if not unreduced or len(unreduced.errors) < len(finding.nodes):
        return finding
    results = replay.judge(finding.nodes[:1])
    clear = unreduced.errors[finding.nodes[0]] < results[finding.nodes[0]].error / 3
    return _missing_all_reduce(unreduced, results, replay.graph) if clear else finding


def _by_rank(finding: Finding, ranks: Ranks, reference: Replay) -> Finding:
    """Say what the number of ranks, or the place of their shards, has to do with a fault."""
    count, name = len(ranks.numbers), finding.evidence_node
    if finding.proven and finding.causes[0].id == "bias.multiple" and finding.causes[0].params.get("times") == count:
        return replace(finding, title=f"The bias is added on each of the {count} ranks, and so {count} times in all")
    if name not in ranks.divided or name not in reference.observed or finding.scope.ranks:
        return finding
    shards = next(each for key, each in ranks.shards.items() if key[0] == name)
    parts = np.array_split(reference.judge([name])[name].bad_channels, count // shards.copies)
    wrong = [number for index, number in enumerate(ranks.numbers) if parts[index // shards.copies].any()]
    if not 0 < len(wrong) < count:
        return finding
    return replace(finding, scope=_on(finding.scope, f"only in the share of {counted('rank', wrong)}", wrong))
