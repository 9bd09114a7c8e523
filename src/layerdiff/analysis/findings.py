"""Turns an investigation into findings: one for each fault, however many nodes it touches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from layerdiff.analysis.causes.investigation import Investigation, Solved
from layerdiff.analysis.causes.suspect import Suspect, changes_of
from layerdiff.analysis.error_shape import describe_error, describe_rows
from layerdiff.analysis.impact import measure_impacts
from layerdiff.analysis.judge import LINE_LIMIT
from layerdiff.faults.definition import REGISTRY
from layerdiff.faults.wording import counted
from layerdiff.finding import Cause, Extent, Finding, Status
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.node import Node

_Item = TypeVar("_Item")
_ONE_MECHANISM = ("cache", "mask", "position", "head_mapping", "weight_source")
"""Kinds in which one mistake looks different at each operation that it reaches."""
_EASY_TO_CAPTURE = ("attn_residual", "attn", "ffn_act", "q_rope", "ffn_norm", "attn_norm", "final_norm", "k_rope", "v")


def make_findings(investigation: Investigation, solved: Sequence[Solved]) -> list[Finding]:
    groups = _grouped(solved, lambda first, second: _same_fault(investigation, first, second))
    findings = [_explained(investigation, group) for group in groups]
    replay, model = investigation.replay, investigation.model
    variants = []
    for group in groups:
        changes: dict[str, Node] = {}
        for each in group:
            changes |= changes_of([each.suspect], model.edited(changes), each.changed)
        variants.append(changes)
    for finding, impact in zip(
        findings, measure_impacts(Evaluator(model, replay.store, replay.run), variants), strict=True
    ):
        finding.impact = impact
    _join_companions(findings, groups)
    findings = [_joined(same) for same in _grouped(findings, _same_operation)]
    unexplained = _grouped(investigation.unexplained, lambda first, second: _same_mystery(investigation, first, second))
    for mystery in (_unexplained(investigation, names) for names in unexplained):
        # Where a fault's numbers cannot be matched in full in every layer, it is still one fault.
        if same := next((each for each in findings if _continues(each, mystery)), None):
            same.nodes = sorted({*same.nodes, *mystery.nodes}, key=model.order.__getitem__)
            same.shape = f"explains only a part of the error at {len(mystery.nodes)} of these nodes"
        else:
            findings.append(mystery)
    return sorted(findings, key=lambda finding: model.order[finding.nodes[0]])


def _same_operation(first: Finding, second: Finding) -> bool:
    """Faults that change the same operations, and need each other there, are mended together."""
    operations = first.causes[0].operations, second.causes[0].operations
    causes = [{cause.id for cause in each.causes} for each in (first, second)]
    return first.nodes == second.nodes and operations[0] == operations[1] and causes[0] == causes[1]


def _joined(findings: list[Finding]) -> Finding:
    return replace(
        findings[0],
        title="; and ".join([findings[0].title, *(each.title[0].lower() + each.title[1:] for each in findings[1:])]),
    )


def _continues(finding: Finding, mystery: Finding) -> bool:
    if not finding.causes or not mystery.causes:
        return False
    known, partial = finding.causes[0], mystery.causes[0]
    same_place = finding.scope.layers == mystery.scope.layers
    return known.id == partial.id or (known.kind == partial.kind and known.kind in _ONE_MECHANISM and same_place)


def _grouped(items: Iterable[_Item], belong: Callable[[_Item, _Item], bool]) -> list[list[_Item]]:
    groups: list[list[_Item]] = []
    for item in items:
        joined = [group for group in groups if any(belong(each, item) for each in group)]
        groups = [group for group in groups if not any(group is each for each in joined)]
        groups.append([*(each for group in joined for each in group), item])
    return groups


def _layers(investigation: Investigation, names: Iterable[str]) -> list[int]:
    return sorted({layer for name in names if (layer := investigation.model[name].layer) is not None})


def _same_fault(investigation: Investigation, first: Solved, second: Solved) -> bool:
    one, other = first.suspect, second.suspect
    if one.key == other.key:
        return True
    if one.fault is other.fault and one.edits.keys() == other.edits.keys():
        return first.changed.isdisjoint(second.changed)
    if one.fault.kind != other.fault.kind or not one.edits.keys().isdisjoint(other.edits):
        return False
    # The same mistake, in the same layers, has other details at each operation.
    related = one.fault.kind in _ONE_MECHANISM or (one.fault is other.fault and not one.family)
    return related and _layers(investigation, first.changed) == _layers(investigation, second.changed)


def _same_mystery(investigation: Investigation, first: str, second: str) -> bool:
    one, other = investigation.model[first], investigation.model[second]
    if one.role == other.role:
        return True
    if one.layer != other.layer and None not in (one.layer, other.layer):
        return False
    regions = [investigation.replay.region(name) for name in (first, second)]
    if len(regions[0]) > 1 or len(regions[1]) > 1:
        return not set(regions[0]).isdisjoint(regions[1])
    rows = [investigation.results[name].bad_rows for name in (first, second)]
    return (
        type(one.operation) is type(other.operation)
        and len(rows[0]) == len(rows[1])
        and (rows[0] == rows[1]).mean() > 0.9
    )


def _cause(suspect: Suspect, status: Status, error: float, roles: Iterable[str], same: Iterable[Suspect] = ()) -> Cause:
    fault = suspect.fault
    params = {key: list(value) if isinstance(value, tuple) else value for key, value in suspect.params.items()}
    if suspect.value_range:
        params["range"] = list(suspect.value_range)
    does = f"{fault.explanation}: {suspect.detail}" if suspect.detail else fault.explanation
    others = list(dict.fromkeys(each.fault.id for each in same if each.fault is not fault))
    return Cause(
        fault.kind, fault.id, status, params, does, fault.needs, fault.fix, list(dict.fromkeys(roles)), error, others
    )


def _explained(investigation: Investigation, group: list[Solved]) -> Finding:
    model, replay = investigation.model, investigation.replay
    lead = min(group, key=lambda each: (bool(each.explanation.tied), each.suspect.tailored))
    suspect, explanation = lead.suspect, lead.explanation
    changed = sorted({name for each in group for name in each.changed}, key=model.order.__getitem__)
    shown = {name for each in group for name in each.changed - each.unseen}
    blamed = {name for name in replay.frontier(shown) if name in investigation.failures} | {
        each.target for each in group
    }
    status: Status = "tied" if explanation.tied else "reproduced"
    causes = [_cause(suspect, status, lead.after.error, (model[name].role for name in changed), explanation.same_maths)]
    causes += [_cause(each, status, lead.after.error, each.edits) for each in explanation.tied]

    layers, possible = _layers(investigation, shown), _layers(investigation, changed)
    parts = []
    if layers:
        everywhere = len(possible) == model.layers
        parts.append(
            f"in all {model.layers} layers" if len(layers) == model.layers else f"in {counted('layer', layers)}"
        )
        if len(possible) > len(layers):
            parts[0] += " (too small to show in the others)" if everywhere else " (too small to show in some others)"
    if suspect.heads:
        parts.append(f"only in {counted('head', suspect.heads)}")
    captured = replay.observed[lead.target].rows
    if suspect.rows:
        parts.append(suspect.rows.text)
    elif lead.before.row_ratios[lead.before.bad_rows.argmax()] > 2 * LINE_LIMIT:  # a faint error has no sharp edge
        parts.append(describe_rows(captured[lead.before.bad_rows], captured, replay.run))
    rows = np.flatnonzero(suspect.rows.select(replay.run)) if suspect.rows else None
    scope = Extent(
        ", ".join(part for part in parts if part != "at every position"),
        layers if 0 < len(layers) < model.layers else None,
        list(suspect.heads) if suspect.heads else None,
        None if rows is None else rows.tolist(),
        None if rows is None else np.unique(replay.run.calls[rows]).tolist(),
    )
    title = causes[0].engine_does
    next_step = ""
    if forms := explanation.other_forms:
        others = " or ".join(
            each.detail if each.edits.keys() == suspect.edits.keys() else f"at {', '.join(each.edits)}"
            for each in forms
        )
        next_step = f"the same fault fits as well in another form ({others})"
        next_step += f"; capture {explanation.settle_at} to tell" * bool(explanation.settle_at)
    if explanation.tied:
        title = f"{len(causes)} causes fit equally well"
        next_step = (
            f"capture {explanation.settle_at}, where they differ"
            if explanation.settle_at
            else "run a longer input (--length 256) with two prefill chunks and decode steps, in float32 if you can"
        )
    finding = Finding(
        title, nodes=sorted(blamed, key=model.order.__getitem__), causes=causes, scope=scope, next_step=next_step
    )
    finding.evidence_node, finding.error, finding.noise = lead.target, lead.before.error, lead.before.noise
    # A fault that wipes out a value hides every other fault in how that value was made.
    wipes = suspect.fault.id in ("weight_source.zeros", "missing_or_extra_op.skipped")
    _list_alternatives(finding, dict.fromkeys(lead.effects, 0.0) if wipes else lead.effects)
    return finding


def _join_companions(findings: list[Finding], groups: list[list[Solved]]) -> None:
    """A fault that never explains a node by itself also lists the causes that it needs beside it."""
    own = [finding.causes[0] for finding in findings]
    for finding, group in zip(findings, groups, strict=True):
        needed = set.intersection(*({each.key for each in solved.companions} for solved in group))
        for other, cause in zip(groups, own, strict=True):
            proven = cause.status == finding.causes[0].status == "reproduced"
            if other is not group and proven and any(each.suspect.key in needed for each in other):
                finding.causes.append(replace(cause, error=finding.causes[0].error))
                finding.ruled_out = [each for each in finding.ruled_out if each != cause.id]


def _list_alternatives(finding: Finding, effects: Mapping[str, float]) -> None:
    kinds = {cause.kind for cause in finding.causes}  # a cause can contain others of its kind
    named = {each for cause in finding.causes for each in cause.same_maths}
    named |= {each for each in effects if REGISTRY[each].kind in kinds}
    finding.ruled_out = [each for each, effect in effects.items() if effect > 4 and each not in named]
    finding.untestable = [each for each, effect in effects.items() if effect <= 4 and each not in named]


def _unexplained(investigation: Investigation, names: list[str]) -> Finding:
    model, replay = investigation.model, investigation.replay
    names = sorted(names, key=model.order.__getitem__)
    target = next((name for name in names if name in investigation.unsolved), names[0])
    result, unsolved, region = investigation.results[target], investigation.unsolved.get(target), replay.region(target)
    roles = ", ".join(dict.fromkeys(model[name].role for name in names))
    layers = _layers(investigation, names)
    where = (
        ""
        if not layers
        else f"in all {len(layers)} layers"
        if len(layers) == model.layers
        else f"in {counted('layer', layers)}"
    )
    finding = Finding(
        f"Unexplained error {'at' if len(region) == 1 else 'at or before'} {roles}",
        nodes=names,
        scope=Extent(where, layers if 0 < len(layers) < model.layers else None),
        evidence_node=target,
        error=result.error,
        noise=result.noise,
        shape=describe_error(replay, target, result),
        next_step=_next_capture(investigation, region),
    )
    if unsolved:
        finding.causes = [_cause(each, "partial", unsolved.error, each.edits) for each in unsolved.partial]
        if not (finding.causes or investigation.out_of_time) and _holds_leftovers(investigation, region):
            finding.causes = [
                _cause(Suspect(REGISTRY["cache.not_written"], {}), "partial", np.nan, [model[target].role])
            ]
        _list_alternatives(finding, unsolved.effects)
    if investigation.out_of_time:
        finding.next_step = f"the search ran out of time: raise --budget, or {finding.next_step}"
        finding.ruled_out = []
    return finding


def _holds_leftovers(investigation: Investigation, region: list[str]) -> bool:
    """Some rows of a cache are right and the others nothing like it. What a buffer held before cannot be reproduced."""
    result = investigation.results[region[0]] if len(region) == 1 else None
    if result is None or not investigation.model[region[0]].operation.copies:
        return False
    return not result.bad_rows.all() and result.error > 0.7 * np.sqrt(result.bad_rows.mean())


def _next_capture(investigation: Investigation, region: list[str]) -> str:
    model, observed = investigation.model, investigation.replay.observed
    hidden = [name for name in region[:-1] if name not in observed]
    if len(region) == 1:
        return "the fault is inside this operation; --repro DIR saves its inputs and the right output"
    if not hidden:
        return f"capture whole rows, for every token, of {region[-2]} and what comes before it"
    layers = _layers(investigation, hidden)
    if len(layers) > 2:
        return f"capture layers.{layers[len(layers) // 2 - 1]}.out, or better every layer's out"
    by_role = {model[name].role: name for name in hidden}
    choice = next((by_role[role] for role in _EASY_TO_CAPTURE if role in by_role), hidden[len(hidden) // 2])
    return f"capture {choice}, to split the {len(region)} operations that could hold the fault"
