"""Decides whether a cause stands alone, is the same maths as others, or ties with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerdiff.analysis.causes.case import Case
from layerdiff.analysis.causes.ranking import rank
from layerdiff.analysis.causes.search import Search
from layerdiff.analysis.causes.suspect import State, Suspect
from layerdiff.analysis.causes.trial import Trial, row_squares
from layerdiff.faults.definition import KINDS
from layerdiff.graph.operations import Norm
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import Array

_SPECIFIC = KINDS[: KINDS.index("wiring")]
_SAME_MATHS = 0.03  # distance between two effects, over their size; fitted numbers are not exact
_BYPASS = ("missing_or_extra_op.skipped", "wiring.input")  # a norm whose result nothing reads is skipped
_FAINT = 6.0  # in units of noise
_MOST_KINDS = 3
_TABLE_HANDICAP = 3


@dataclass
class Explanation:
    """One fault of a region."""

    suspect: Suspect
    tied: list[Suspect] = field(default_factory=list)
    same_maths: list[Suspect] = field(default_factory=list)
    other_forms: list[Suspect] = field(default_factory=list)
    """The same fault in other operations, or with other details, where that fits as well."""
    settle_at: str | None = None
    """The uncaptured node at which the tied causes differ most."""

    @property
    def vague(self) -> bool:
        return len({each.fault.kind for each in (self.suspect, *self.tied)}) > _MOST_KINDS


def explain(search: Search, state: State, witnesses: Sequence[str], hints: Sequence[Suspect]) -> list[Explanation]:
    """Drop the faults that are not needed, and weigh each of the rest against its rivals. Empty if they are refuted."""
    case, known = search.case, {each.key for each in hints}
    hinted = all(each.key in known and not each.solved for each in state)
    for suspect in state if len(state) > 1 else ():
        rest = tuple(each for each in state if each is not suspect)
        if rest and not case.measure(rest).fails:
            state = rest
    if hinted:  # a fault that is known to be in the engine beats any new one
        return [Explanation(suspect) for suspect in state]
    if _refuted_elsewhere(case, state, witnesses):
        return []
    if len(state) > 1:  # two wrong causes can add up to one right one
        singles = [score.suspect for score in rank(case.wide, (), search.rivals((), state), fitted=True)[:2]]
        state = next(((each,) for each in singles if case.reproduces((each,))), state)
    explanations: list[Explanation] = []
    for index, suspect in enumerate(state):
        others = (*(each.suspect for each in explanations), *state[index + 1 :])
        rivals = [suspect, *(each for each in search.rivals(others, (suspect,)) if each is not suspect)]
        explanations.append(_weigh(case, others, rivals, witnesses))
    return [] if any(_fits_any_factor(case, each.suspect) for each in explanations) else explanations


def _fits_any_factor(case: Case, suspect: Suspect) -> bool:
    """Whatever is wrong with a norm's sum, one row is off by a factor. Only a number that people use is then a sign."""
    if not suspect.family or len(case.bad_rows) > 1 or not isinstance(case.model[case.target].operation.core, Norm):
        return False
    return suspect.value != float(f"{suspect.value:.1g}") and suspect.value not in suspect.family.known.values()


def _refuted_elsewhere(case: Case, state: State, witnesses: Sequence[str]) -> bool:
    """Whether a number was fitted to a faint error, and makes the same node of another failing layer much worse.

    On one faint error, many a wrong cause has a number that fits. The true one has the same number in each layer.
    """
    if len(witnesses) < 2 or not any(each.family for each in state) or case.failure.ratio > _FAINT:
        return False
    for name in witnesses:
        before, after = row_squares(_witness_trial(case, name).errors([(), state])).mean(axis=1)
        if after > 4 * before:
            return True
    return False


def _witness_trial(case: Case, witness: str, given: State = ()) -> Trial:
    replay = case.replay
    rows = spread_out(replay.observed[witness].rows, 48)
    return Trial(replay, witness, rows, replay.region(witness), case.deadline, given=given)


def _fit_alike(squares: Array, size: int) -> Array:
    """Which mean squares the trace cannot tell from the least."""
    alike: Array = squares <= squares.min() * (1.2 + 6 / np.sqrt(size)) + 0.01
    return alike


def _weigh(case: Case, others: State, rivals: list[Suspect], witnesses: Sequence[str]) -> Explanation:
    trial = replace(case, given=(*others, rivals[0])).trial(case.wide.rows)
    wrong = np.isin(trial.rows, case.bad_rows)
    squares = row_squares(trial.errors([(*others, each) for each in rivals]))
    # A table read off the trace also absorbs some rounding, such as that of the weights.
    squares *= np.array([_TABLE_HANDICAP if each.tailored else 1 for each in rivals])[:, None]
    alike = _fit_alike(squares[:, wrong].mean(axis=1), trial.observed[wrong].size) & _fit_alike(
        squares.mean(axis=1), trial.observed.size
    )
    fitting = [each for each, fits in zip(rivals, alike, strict=True) if fits] or rivals[:1]
    fitting = [each for each in fitting if not each.tailored] or fitting

    for name in witnesses if len({each.key for each in fitting}) > 1 else ():
        fitting = _cross_examine(case, others, fitting, name)
    fitting = [each for each in fitting if each is rivals[0] or not case.breaks((*others, each))] or rivals[:1]
    fitting.sort(key=lambda each: (each.restrictions, each.rare, KINDS.index(each.fault.kind), bool(each.family)))

    states = [others, *((*others, each) for each in fitting)]
    here = trial.outputs([trial.changes(state) for state in states])
    kinds = {each.fault.kind for each in fitting}
    elsewhere = trial.on_other_calls(states) if len(kinds) > 1 and len(case.replay.run) > 3 else None

    def same(first: int, second: int) -> bool:
        if fitting[first].fault.kind == fitting[second].fault.kind:
            return _coincide(trial, here, first + 1, second + 1)
        # Equal numbers on this trace alone may be an accident of how the tokens were divided into calls.
        return elsewhere is not None and all(
            _coincide(trial, each, first + 1, second + 1) for each in (here, elsewhere)
        )

    standing: list[int] = []
    merged: list[Suspect] = []
    for index in sorted(range(len(fitting)), key=lambda index: _precedence(fitting[index])):
        suspect = fitting[index]
        if any(fitting[kept].fault is suspect.fault for kept in standing):
            continue
        if any(same(kept, index) and _absorbs(fitting[kept], suspect) for kept in standing):
            merged.append(suspect)
        else:
            standing.append(index)
    first, *tied = (fitting[index] for index in sorted(standing))
    forms = {
        (each.key, *each.edits): each
        for each in fitting
        if each.fault is first.fault
        and not each.rare
        and each.restrictions == first.restrictions
        and (each.edits.keys().isdisjoint(first.edits) or (not each.family and each.key != first.key))
    }
    other_forms = list(forms.values())[:2]
    unsettled = tied or other_forms
    settle_at = _telling_node(trial, others, [first, *unsettled]) if unsettled else None
    return Explanation(first, tied, merged, other_forms, settle_at)


def _precedence(suspect: Suspect) -> tuple[bool, bool]:
    """Among faults with the same maths, the least gives its name."""
    return suspect.fault.kind not in _SPECIFIC, suspect.fault.id == _BYPASS[1]


def _absorbs(kept: Suspect, other: Suspect) -> bool:
    """Whether two faults that give the same result are one cause, or two that one more tensor would tell apart."""
    kinds = kept.fault.kind, other.fault.kind
    if kinds[0] == kinds[1] or not kept.edits.keys().isdisjoint(other.edits):
        return True
    if (kept.fault.id, other.fault.id) == _BYPASS and kept.params["what"] == "norm":
        return True
    return kinds[0] in _SPECIFIC and kinds[1] not in _SPECIFIC and not (kept.partial and len(kept.edits) == 1)


def _coincide(trial: Trial, outputs: Array, first: int, second: int) -> bool:
    """Whether two of `outputs`, whose first is without the fault, are the same."""
    difference, effect = (trial.distance(outputs[first], outputs[other]) for other in (second, 0))
    return difference <= _SAME_MATHS**2 * effect


def _cross_examine(case: Case, others: State, fitting: list[Suspect], witness: str) -> list[Suspect]:
    """The same node of another layer, if it has the same fault, can break a tie."""
    trial = _witness_trial(case, witness, (*others, fitting[0]))
    squares = row_squares(trial.errors([(*others, each) for each in fitting])).mean(axis=1)
    if squares.min() > 2:
        return fitting
    return [each for each, fits in zip(fitting, _fit_alike(squares, trial.observed.size), strict=True) if fits]


def _telling_node(trial: Trial, others: State, suspects: list[Suspect]) -> str | None:
    graph = trial.replay.graph
    hidden = [name for name in graph.nodes if name in trial.focus and name not in trial.replay.observed][:64]
    variants = [trial.changes((*others, each)) for each in suspects]
    gaps = {}
    for name, values in trial.evaluator.variants(dict.fromkeys(hidden, trial.rows[-4:]), variants):
        distances = np.linalg.norm((values[1:] - values[0]).reshape(len(values) - 1, -1), axis=1)
        # Scores, probabilities and caches are awkward to get out of fused kernels.
        ease = 1.0 if graph[name].width and not graph[name].operation.copies else 0.2
        gaps[name] = ease * float(np.nan_to_num(distances / (np.linalg.norm(values[0]) + distances + 1e-30)).mean())
    return max(gaps, key=lambda name: round(gaps[name], 2)) if max(gaps.values(), default=0) > 0.01 else None
