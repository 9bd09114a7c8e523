"""Ranks suspects by how much of the error each removes, fitting the numbers of those that have one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from layerdiff.analysis.causes.suspect import State, Suspect
from layerdiff.analysis.causes.trial import Trial, loss, row_squares
from layerdiff.numerics.formats import Array

_FITTED_FAMILIES = 5
_FIT_STEPS = 7


@dataclass(frozen=True, eq=False)
class Score:
    suspect: Suspect
    loss: float
    square: float
    """The mean square of the error that is left, in units of noise."""
    alignment: float
    """The cosine between its effect and the error. High for a true fault that is given too wide a scope."""
    effect: float
    """The mean square of its effect, in units of noise."""

    @property
    def order(self) -> tuple[float, bool, bool]:
        """The least loss first and, among equals, the likeliest."""
        return round(self.loss, 2), self.suspect.tailored, self.suspect.rare


def rank(
    trial: Trial, state: State, suspects: Sequence[Suspect], *, fitted: bool = False, rough: bool = False
) -> list[Score]:
    """Score each suspect on top of `state`, best first. Unless they are `fitted` already, families are searched;
    if `rough`, only by interpolation.
    """
    base = trial.errors([state])[0]
    members: list[tuple[int, Suspect]] = []
    for index, suspect in enumerate(suspects):
        family = None if fitted else suspect.family
        values = [value for value in family.grid if value != family.correct] if family else None
        members += [(index, suspect.at(value)) for value in values] if values else [(index, suspect)]
    scores: dict[int, Score] = {}
    curves: dict[int, dict[float, Array]] = defaultdict(dict)
    for member, errors in trial.each_error([(*state, suspect) for _, suspect in members]):
        index, suspect = members[member]
        if suspect.family and not fitted:
            curves[index][suspect.value] = errors
            if suspect.family.correct:
                curves[index][suspect.family.correct] = base
        else:
            scores[index] = _score(suspect, errors, base)
    starts = {index: _interpolate(suspects[index], curve, base) for index, curve in curves.items()}
    promising = sorted(starts, key=lambda index: starts[index].loss)[:_FITTED_FAMILIES]
    promising = [index for index in promising if starts[index].loss < loss(base) - 0.05]
    if rough:
        return sorted((scores | starts).values(), key=lambda score: score.loss)
    # An interpolated score is a guess, so a family that is not fitted must not lead.
    scores |= {index: replace(start, loss=max(start.loss, loss(base))) for index, start in starts.items()}
    scores |= zip(promising, fit(trial, state, [starts[index].suspect for index in promising], base), strict=True)
    return sorted((scores[index] for index in sorted(scores)), key=lambda score: score.order)


def shortlist(glance: Trial, state: State, suspects: Sequence[Suspect], count: int) -> list[Suspect]:
    """Those worth more rows, judged on a few: the best, the best aligned, and any that these rows say little about."""
    scores = rank(glance, state, suspects, rough=True)
    base = glance.errors([state])[0]
    floor = float(row_squares(base).mean())
    if scores[0].loss < loss(base) / 3 and floor > 1000:  # far from noise, and one suspect all but closes the gap
        return [score.suspect for score in scores[:count] if score.loss < 0.8 * loss(base)]
    kept = {*scores[:count], *sorted(scores, key=lambda score: -score.alignment)[: count // 3]}
    return [
        score.suspect
        for score in scores
        if score in kept or score.effect < min(floor / 8, 0.5) or (floor < 9 and score.square < floor + 2)
    ]


def fit(trial: Trial, state: State, suspects: Sequence[Suspect], base: Array) -> list[Score]:
    """Gauss-Newton steps on each suspect's number, all suspects side by side."""
    best: dict[int, Score] = {}
    active = {index: (suspect.value, 0.02) for index, suspect in enumerate(suspects)}
    for _ in range(_FIT_STEPS):
        if not active:
            break
        pairs = [
            suspects[index].at(value * factor) for index, (value, gap) in active.items() for factor in (1, 1 + gap)
        ]
        errors = trial.errors([(*state, suspect) for suspect in pairs])
        for position, (index, (value, gap)) in enumerate(list(active.items())):
            here, slope = errors[2 * position], (errors[2 * position + 1] - errors[2 * position]) / (value * gap)
            score = _score(pairs[2 * position], here, base)
            if index in best and score.loss > best[index].loss:
                active[index] = ((value * best[index].suspect.value) ** 0.5, gap)
                continue
            step = _best_step(here, slope.astype(np.float64))
            leeway = max(0.2 * score.square, _chance(score.square, here.size))
            reach = float(np.sqrt(leeway / (np.square(slope, dtype=np.float64).mean() + 1e-300)))
            best[index] = replace(
                score, suspect=replace(score.suspect, value_range=(max(value - reach, 0), value + reach))
            )
            if loss(here + np.float32(step) * slope) > score.loss - 0.003:
                del active[index]
            else:
                active[index] = (
                    float(np.clip(value + step, value / 100, value * 10)),
                    min(max(abs(step) / value, 1e-3), 0.02),
                )
    return [best[index] for index in range(len(suspects))]


def tidy(trial: Trial, state: State, suspect: Suspect) -> Suspect:
    """Fit a family's number, then prefer a value that people use, if it fits as well."""
    family = suspect.family
    if family is None:
        return suspect
    (best,) = fit(trial, state, [suspect], trial.errors([state])[0])
    value = best.suspect.value
    rounded = [10.0 ** round(np.log10(value)), *(float(f"{value:.{digits}g}") for digits in (1, 2, 3, 4, 5))]
    named = sorted(
        (each for each in family.known.values() if abs(each / value - 1) < 0.1), key=lambda each: abs(each - value)
    )
    values = list(dict.fromkeys(each for each in (*rounded[:2], *named[:1], *rounded[2:]) if each != family.correct))
    squares = row_squares(trial.errors([(*state, suspect.at(each)) for each in values])).mean(axis=1) if values else []
    # The last digits of a fit absorb the engine's own rounding of the number.
    alike = best.square + max(0.04 * best.square, _chance(best.square, trial.observed.size))
    limits = [max(alike, abs(each / value - 1) < 1e-3) for each in values]
    value = next((each for each, square, limit in zip(values, squares, limits, strict=True) if square <= limit), value)
    meaning = next((f" ({name})" for name, each in family.known.items() if each == value), "")
    label = "" if suspect.fault.explanation.endswith(family.name) else f"{family.name} "
    detail = f"{label}{value:.6g}{meaning}" + (f", not {family.correct:g}" if family.correct not in (None, 1) else "")
    low, high = best.suspect.value_range or (value, value)
    if high - low > 0.02 * value:
        detail += f"; {low:.3g} to {high:.3g} would fit"
    return replace(best.suspect.at(value), detail=detail)


def _chance(square: float, count: int) -> float:
    """How far a fit to `count` values can get below the mean square of the true number: three standard errors."""
    return 9 * max(square, 1) / count


def _score(suspect: Suspect, errors: Array, base: Array) -> Score:
    effect = errors - base
    effects, squares = row_squares(effect).astype(np.float64), row_squares(base).astype(np.float64)
    products = np.einsum("ij,ij->i", effect, base) / base.shape[1]
    alignment = float(np.mean(-products / np.sqrt((effects + 0.1) * (squares + 0.1))))
    return Score(suspect, loss(errors), float(row_squares(errors).mean()), alignment, float(effects.mean()))


def _best_step(errors: Array, direction: Array) -> float:
    """The multiple of `direction` that lowers the loss most, to first order in the weights of the rows."""
    weights = 1 / (1 + row_squares(errors).astype(np.float64))
    along = np.einsum("ij,ij->i", errors, direction) @ weights
    return float(-along / (np.einsum("ij,ij->i", direction, direction) @ weights + 1e-300))


def _interpolate(suspect: Suspect, curve: dict[float, Array], base: Array) -> Score:
    """The best point on the straight lines between neighbouring members of a family."""
    points = list(curve.items())
    for low, high in pairwise(sorted(curve)):
        direction = curve[high] - curve[low]
        share = float(np.clip(_best_step(curve[low], direction), 0, 1))
        points.append((low + share * (high - low), curve[low] + np.float32(share) * direction))
    value, errors = min(points, key=lambda point: loss(point[1]))
    return _score(suspect.at(value), errors, base)
