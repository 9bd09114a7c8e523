"""Looks for faults of the capture before the engine is judged. Each suspicion is tested by a replay."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.observation import Observation
from layerdiff.analysis.side_checks import aliasing
from layerdiff.analysis.side_checks.corruption import SAMPLE, Corruption, find_corrupt, report_corruption
from layerdiff.analysis.side_checks.other_prompt import check_prompt
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.graph.attention import Cache
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.node import Graph
from layerdiff.models.model import Model
from layerdiff.numerics.distance import distance
from layerdiff.numerics.formats import Array

_ROWS = 8
_SPARSE = 40


def screen(binding: Binding, model: Model) -> SideResult:
    result = SideResult()
    observed = binding.observed
    ends = {name: _ends(observed[name]) for name in _first_look(binding, model)}
    if _suspects(ends, binding) or _copies(aliasing.alike_samples(_tails(ends)), binding, model.graph):
        ends = {name: ends.get(name) or _ends(each) for name, each in observed.items()}
        report_corruption(_confirmed(_suspects(ends, binding), binding, model), result)
        tails = {name: tail for name, tail in _tails(ends).items() if name not in result.distrusted}
        groups = aliasing.identical_groups(tails, lambda name: observed[name].load())
        _find_aliases(_copies(groups, binding, model.graph), binding, model, result)
    if "embed" in observed and "embed" not in result.distrusted:
        check_prompt(binding, model, result)
    return result


def _first_look(binding: Binding, model: Model) -> Iterable[str]:
    """All whose ends can be read alone. Of the rest three layers, since a logger treats all layers alike."""
    layers = (None, 0, 1, model.graph.layers - 1)
    sparse = len(binding.observed) <= _SPARSE
    return [
        name
        for name, each in binding.observed.items()
        if each.node.width and (sparse or each.node.layer in layers or _in_file(each))
    ]


def _ends(observation: Observation) -> tuple[Array, Array]:
    """The first and the last values. The first token is a poor witness of equality: RoPE leaves it alone."""
    if _in_file(observation):
        first, last = observation.records[0], observation.records[-1]
        return first.ranges()(0, SAMPLE), last.ranges()(max(last.size - SAMPLE, 0), last.size)
    rows = observation.rows
    ends = np.union1d(rows[:SAMPLE], rows[-SAMPLE:])
    flat = observation.select(ends).reshape(-1)
    return flat[:SAMPLE].copy(), flat[-SAMPLE:].copy()


def _in_file(observation: Observation) -> bool:
    records = observation.records
    return bool(records) and records[-1].size >= SAMPLE and records[-1].in_file


def _tails(ends: Mapping[str, tuple[Array, Array]]) -> dict[str, Array]:
    return {name: tail for name, (_, tail) in ends.items()}


def _suspects(ends: Mapping[str, tuple[Array, Array]], binding: Binding) -> dict[str, Corruption]:
    observed = binding.observed
    heads = {name: head for name, (head, _) in ends.items() if observed[name].node.width and not observed[name].step}
    printed = {name: observed[name].load() for name in ends if observed[name].step}
    return find_corrupt(heads, printed, list(ends))


def _confirmed(suspects: dict[str, Corruption], binding: Binding, model: Model) -> dict[str, Corruption]:
    """An engine can read stray memory too. But then its next operation shows those values, not the right ones."""
    confirmed = {}
    for kind in set(suspects.values()):
        first = next(name for name, each in suspects.items() if each is kind)
        after = _descendants(model.graph, first)
        witnesses = [name for name, each in binding.observed.items() if name in after and each.node.width]
        witness = next((name for name in witnesses if name not in suspects), None)
        if witness is None:
            confirmed[kind] = kind.telling
        else:
            without, using = (_distances([witness], ignored, binding, model)[witness] for ignored in (suspects, ()))
            confirmed[kind] = without < min(0.5, using / 2)
    return {name: kind for name, kind in suspects.items() if confirmed[kind]}


def _copies(groups: Iterable[list[str]], binding: Binding, graph: Graph) -> list[list[str]]:
    """Without the groups that are equal by definition: a cache and what it stores, and anything at position 0 alone."""

    def origin(name: str) -> object:
        node = graph[name]
        if not binding.observed[name].rows.any() and node.heads:
            return node.layer
        return node.inputs[0] if isinstance(node.operation, Cache) else name

    return [group for group in groups if len(set(map(origin, group))) > 1]


def _find_aliases(groups: list[list[str]], binding: Binding, model: Model, result: SideResult) -> None:
    graph = model.graph
    returning = aliasing.returning_groups(groups, binding.observed)
    earlier = {name for group in groups for name in group[:-1]}
    testable = [name for group in groups for name in group if graph[name].width]
    errors = _distances(testable, earlier | result.distrusted, binding, model)
    wrong: set[str] = set()
    for *members, last in groups:
        # The last one is what its own operation computes, so it is no copy. An ancestor cannot have read it.
        if errors.get(last, np.inf) < 0.2:
            misfits = [name for name in members if errors[name] > max(5 * errors[last], 1e-3)]
            if any(last in _descendants(graph, name) for name in misfits):
                wrong.update(misfits)
    for group in groups:
        # Once the logger is known to alias, the replay need not prove it again for each buffer.
        suspicious = group in returning or ((wrong or returning) and graph[group[0]].layer != graph[group[-1]].layer)
        if suspicious and wrong.isdisjoint(group):
            wrong.update(group)
    shown = [[binding.observed[name].label for name in group] for group in groups if wrong.intersection(group)]
    aliasing.report_aliases(shown, [name for name in binding.observed if name in wrong], result)


def _distances(names: Iterable[str], ignored: Collection[str], binding: Binding, model: Model) -> dict[str, float]:
    """How far the last captured rows of nodes are from their replay, with the `ignored` nodes not pinned."""
    observed = binding.observed
    pins = {name: each for name, each in observed.items() if name not in ignored}
    wanted = {name: observed[name].rows[-_ROWS:] for name in names}
    replayed = Evaluator(model.graph, model.store, binding.run, pins).values(wanted)
    return {name: distance(observed[name].select(wanted[name]), values[0]) for name, values in replayed}


def _descendants(graph: Graph, name: str) -> set[str]:
    reached = {name}
    for node in graph:
        if not reached.isdisjoint(node.inputs):
            reached.add(node.name)
    return reached - {name}
