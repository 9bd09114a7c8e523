"""Finds the faults that look like a given one, at the cost of one layer.

Trying every fault through a whole model is slow. But a fault that gives the same logits as another gives the same
layer output too, so one layer is run with the known fault and searched as if it were a trace.
"""

from dataclasses import replace

from layerdiff.analysis.causes.case import Case
from layerdiff.analysis.causes.ranking import rank, tidy
from layerdiff.analysis.causes.screening import Screening
from layerdiff.analysis.causes.suspect import RARE, State, Suspect
from layerdiff.analysis.observation import Observation
from layerdiff.faults.catalogue import list_faults
from layerdiff.faults.definition import Fault
from layerdiff.graph.evaluate import Evaluator
from layerdiff.numerics.formats import FLOAT32
from layerdiff.numerics.precision import Precision

_MOST = 12
_OF_WEIGHTS = ("weight_layout", "weight_source", "dequantization")
_MOVING_VALUES = (*_OF_WEIGHTS, "kernel", "head_mapping", "wiring")
"""The kinds that a scrambled weight can imitate."""


def lookalikes(case: Case, others: State, state: State) -> list[Suspect]:
    """The suspects that remove much of what `state` does from the error of a deep region, beside the `others`."""
    small = _one_layer_case(case, others, state)
    alike = [each.suspect for each in Screening(small, ()).up_to(RARE) if not each.suspect.tailored] if small else []
    alike = [each for index, each in enumerate(alike) if sum(one.fault is each.fault for one in alike[:index]) < 3]
    layers = {case.model[name].layer for name in case.wide.changes(state)}
    scope = state[0].layers if layers.issuperset(case.layers) or layers == {None} else frozenset(layers)
    scores = rank(case.wide, others, [replace(each, layers=scope) for each in alike[:_MOST]], fitted=True)
    halfway = (case.wide.loss(others) + case.wide.loss((*others, *state))) / 2
    near = [tidy(case.wide, others, each.suspect) for each in scores if each.loss < halfway]
    return [each for each in near if not each.degenerate]


def _one_layer_case(case: Case, others: State, state: State) -> Case | None:
    """A case whose trace is the output of one layer that has the faults `state`, on top of the `others`."""
    replay = case.replay.edited(case.wide.changes(others))
    changes = case.wide.changes((*others, *state))
    changed = list(case.wide.changes(state))
    layers = sorted({layer for name in changed if (layer := case.model[name].layer) is not None})
    if layers or "embed" in changed:
        layer = layers[len(layers) // 2] if layers else 0
        names = [f"layers.{layer - 1}.out"] * (layer > 0) + [f"layers.{layer}.out"]
    else:
        names = [f"layers.{case.model.layers - 1}.out", "logits"]
    if not all(name in case.model for name in names):
        return None
    rows = replay.run.positions[: replay.run.call_stop[case.wide.rows[-1]]]
    faulty = Evaluator(replay.graph.edited(changes), replay.store, replay.run)
    observed = {}
    for name, values in faulty.values(dict.fromkeys(names, rows), columns=case.columns if "logits" in names else None):
        observed[name] = Observation(case.model[name], name, "float32", rows, values.shape[-1], values[0].__getitem__)
        observed[name].format = FLOAT32
    replay = replace(replay, observed=observed, precision=Precision())
    target = names[-1]
    results = replay.judge([target])
    if not results[target].fails:
        return None
    moves_values = any(each.fault.kind in _MOVING_VALUES for each in state)
    faults = [each for each in list_faults() if moves_values or not _scrambles_weights(each)]
    return Case(replay, case.model, target, results, replay.region(target), case.deadline, True, faults)


def _scrambles_weights(fault: Fault) -> bool:
    """These are the dearest to try. Rows permuted by head are spared, as they look like RoPE's other pairing."""
    spared = ("weight_layout.permuted_by_head", "weight_source.zeros")
    return fault.kind in _OF_WEIGHTS and fault.id not in spared
