"""Before a failing node is blamed on the engine, asks whether its tensor was paired with the wrong node."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.causes.investigation import Investigation
from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.matching.leftovers import BY_PRODUCT, Leftover
from layerdiff.analysis.replay import Replay
from layerdiff.graph.names import layer_of
from layerdiff.models.model import Model

_MISNAMED_ERROR = 0.02
_MOST = 0.7
_LAYERS_TO_ASK = 2
_ROWS = 8


class Judged(Protocol):
    """A binding, after its nodes were compared with their replay."""

    @property
    def binding(self) -> Binding: ...
    @property
    def replay(self) -> Replay: ...
    @property
    def results(self) -> Mapping[str, Comparison]: ...


_Judged = TypeVar("_Judged", bound=Judged)


def judge_soundly(binding: Binding, model: Model, judge: Callable[[Binding], _Judged]) -> _Judged:
    """The result of `judge` on the binding, or on a mended one in which no failure rests on a doubtful pair."""
    judged = judge(binding)
    if (mended := _mended(judged, model)) and _is_better(again := judge(mended), judged):
        judged = again
    while withdrawn := _by_products(judged) or _doubtful(judged):
        judged = judge(judged.binding.without(withdrawn))
    return judged


def paired_past_faults(binding: Binding, model: Model, investigation: Investigation) -> Binding | None:
    """Another binding, if there is a surer one now that the engine's wrong values can be reproduced."""
    if not investigation.solved or investigation.out_of_time:
        return None
    # A mistaken pair can look like a fault too, but not like the first one, nor like one of several layers.
    first, *later = investigation.solved
    known = first.changed.union(*(each.changed for each in later if len(set(map(layer_of, each.changed))) > 1))
    open_failures = investigation.failing or any(each.changed - known for each in later)
    loose = any(each.basis not in ("name", "given", "values") for each in binding.sources.values())
    lost = any(each.standing != "harmless" for each in binding.left_out.values())
    if not lost and not (loose and open_failures):
        return None
    imitation = investigation.model.edited({name: investigation.replay.graph[name] for name in known})
    again = binding.matched_again((), replace(model, graph=imitation))
    exact, exact_before = (sum(one.basis == "values" for one in each.sources.values()) for each in (again, binding))
    pairs, pairs_before = ({name: one.strays for name, one in each.sources.items()} for each in (again, binding))
    return again if exact > exact_before and pairs != pairs_before else None


def _failing_roles(judged: Judged) -> dict[str, list[str]]:
    """The roles that are bound by a name of ours and fail in most layers. A logger treats all layers alike."""
    named = defaultdict(list)
    for name in judged.results:
        if judged.binding.sources[name].basis == "name":
            named[judged.replay.graph[name].role].append(name)
    failing = {role: [name for name in names if judged.results[name].fails] for role, names in named.items()}
    return {role: names for role, names in failing.items() if len(names) >= _MOST * len(named[role])}


def _mended(judged: Judged, model: Model) -> Binding | None:
    """The binding by value alone, if some tensor that fails under its name is another node's or in another layout."""
    binding, results = judged.binding, judged.results
    wrong = [
        [name for name in names if results[name].error > _MISNAMED_ERROR] for names in _failing_roles(judged).values()
    ]
    asked = {name for names in wrong for name in names[:_LAYERS_TO_ASK]}
    given = {name for name, each in results.items() if each.fails and binding.sources[name].basis == "given"}
    if not asked and not given:
        return None
    errors = {binding.sources[name].strays[0]: results[name].error for name in asked | given}
    before = {source.strays[0]: name for name, source in binding.sources.items()}
    for name, source in binding.matched_again(asked | given, model).sources.items():
        stray = source.strays[0]
        moved = before.get(stray) != name or source.layout != binding.sources[name].layout
        if moved and source.error is not None and source.error < min(errors.get(stray, 0), 1) / 2:
            return binding.matched_again(set(results), model)
    return None


def _is_better(mended: Judged, named: Judged) -> bool:
    """A fault can make one node's tensor equal to another's. But then later tensors follow from it as it is named."""

    def by_tensor(judged: Judged) -> dict[object, tuple[str, Comparison]]:
        return {judged.binding.sources[name].strays[0]: (name, each) for name, each in judged.results.items()}

    before, after = by_tensor(named), by_tensor(mended)
    if any(not each.fails and (stray not in after or after[stray][1].fails) for stray, (_, each) in before.items()):
        return False
    improved = defaultdict(list)
    for stray in before.keys() & after.keys():
        (old_name, old), (new_name, new) = before[stray], after[stray]
        roles = {named.replay.graph[name].role for name in (old_name, new_name)}
        if old_name != new_name and old.fails:
            # Layers that are counted otherwise are one change for all roles.
            improved[frozenset(roles) if len(roles) > 1 else None].append(not new.fails or new.error < old.error / 2)
    return all(np.mean(each) >= (_MOST if roles else 0.5) for roles, each in improved.items())


def _by_products(judged: Judged) -> dict[str, Leftover]:
    """Failing tensors whose readers fail with them and agree without them: the engine went on from something else."""
    replay, results = judged.replay, judged.results
    groups = [names for names in _failing_roles(judged).values() if len(names) > 1]
    by_value = defaultdict(list)
    for name, result in results.items():
        if result.fails and judged.binding.sources[name].basis in ("values", "sequence", "resemblance"):
            by_value[replay.graph[name].role].append(name)
    found: dict[str, Leftover] = {}
    for names in (*groups, *by_value.values()):
        named = names in groups
        if _healed_without(judged, names[:1]) and (not named or _means_something_else(judged, names[0])):
            found |= dict.fromkeys(_healed_without(judged, names), BY_PRODUCT)
    return found


def _healed_without(judged: Judged, names: list[str]) -> list[str]:
    """Those of the nodes whose failing readers agree, with far less error, once the nodes are computed instead."""
    replay, before = judged.replay, judged.results
    readers = {name: replay.frontier(node.name for node in replay.graph if name in node.inputs) for name in names}
    failing = {name: [each for each in readers[name] if before[each].fails and each not in names] for name in names}
    others = {name: each for name, each in replay.observed.items() if name not in names}
    after = replace(replay, observed=others).judge(each for name in names for each in failing[name])
    healed = {name for name, each in after.items() if not each.fails and each.error < before[name].error / 2}
    return [name for name in names if failing[name] and healed.issuperset(failing[name])]


def _means_something_else(judged: Judged, name: str) -> bool:
    """A constant factor on rows is the search's to judge, since the score scale may be folded into Q or K."""
    replay, result = judged.replay, judged.results[name]
    observation = replay.observed[name]
    if not result.error > _MISNAMED_ERROR or not observation.node.width:
        return result.error > _MISNAMED_ERROR
    rows = observation.rows[:_ROWS]
    ((_, expected),) = replay.evaluator.values({name: rows}, columns=observation.columns)
    own, theirs = observation.select(rows).ravel().astype(float), expected[0].ravel().astype(float)
    return bool((own @ theirs) ** 2 < (1 - _MISNAMED_ERROR**2) * (own @ own) * (theirs @ theirs))


def _doubtful(judged: Judged) -> dict[str, Leftover]:
    sources, reason = judged.binding.sources, "it resembles a node but differs, and nothing confirms the pairing"
    failing = (name for name, result in judged.results.items() if result.fails)
    return {name: Leftover(reason, "suspect", name) for name in failing if sources[name].basis == "resemblance"}
