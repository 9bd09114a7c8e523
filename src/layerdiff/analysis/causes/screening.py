"""Narrows the suspects for one more fault down to finalists: screened on a few rows, then settled on many."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import numpy as np

from layerdiff.analysis.causes.candidates import head_scopes, layer_scopes, row_scopes
from layerdiff.analysis.causes.case import Case
from layerdiff.analysis.causes.depth import layer_shares
from layerdiff.analysis.causes.ranking import Score, rank, shortlist, tidy
from layerdiff.analysis.causes.suspect import BETWEEN_TOKENS, Rows, State, Suspect
from layerdiff.analysis.causes.trial import Trial
from layerdiff.faults.wording import counted

GAIN = 0.25
"""The least drop in loss that is worth building on."""
LIKELY_LAYERS = 4
_SHORTLIST = 18
_FINALISTS = 8
_AT_NOISE = 2.0  # a mean square
_IN_SOME_HEADS = 0.5  # the least alignment of a fault that is right but for its heads


@dataclass
class Screening:
    case: Case
    state: State
    """The faults that each suspect is tried on top of."""
    finalists: list[Score] = field(default_factory=list)
    """The best first."""
    effects: dict[str, float] = field(default_factory=dict)
    """For each fault that was tried, the largest effect of any variant, in units of noise."""
    _tier: int = BETWEEN_TOKENS - 1

    @cached_property
    def left(self) -> Case:
        return self.case.under(self.state)

    @cached_property
    def suspects(self) -> list[Suspect]:
        # One number fitted twice, in two scopes, can follow almost any error.
        fitted = [each for each in self.state if each.family]
        return [
            each
            for each in self.left.suspects(self.state)
            if not any(each.fault is one.fault and each.edits.keys() & one.edits.keys() for one in fitted)
        ]

    @cached_property
    def shares(self) -> dict[int, float]:
        """The layers, the likeliest first, each with its share of the evidence."""
        return layer_shares(self.left.screen(self.left.starts[0]), self.state, self.left.layers)

    def up_to(self, tier: int) -> list[Score]:
        """The finalists, once every suspect of this tier and those before it has been tried."""
        case, state = self.left, self.state
        pool = [each for each in self.suspects if self._tier < each.tier(case.deep) <= tier]
        self._tier = max(self._tier, tier)
        for start in (case.starts[:1] if len(state) > 1 and case.deep else case.starts) if pool else ():
            worthy = shortlist(case.glance(start), state, pool, _SHORTLIST) if case.deep else pool
            scores = rank(case.screen(start), state, worthy)
            self.effects |= {each.fault.id: np.inf for each in set(pool) - set(worthy)}
            for score in scores:
                effect = np.inf if score.suspect.family and case.bad_rows[-1] > 0 else score.effect
                self.effects[score.suspect.fault.id] = max(self.effects.get(score.suspect.fault.id, 0), effect)
            self._settle(scores, case.screen(start))
            if self._at_noise(self.finalists):
                break
        return self.finalists

    def in_layer(self, layer: int, suspects: Sequence[Suspect]) -> bool:
        """Try suspects in one layer of a deep region. True if any becomes a finalist."""
        case, state = self.left, self.state
        in_layers = (each for each in suspects if any(role not in case.model for role in each.edits))
        glance = case.glance(case.starts[0])
        scores = rank(glance, state, [replace(each, layers=frozenset({layer})) for each in in_layers], rough=True)
        base = glance.loss(state)
        worthy = [each.suspect for each in scores if each.loss < base - max(GAIN, min(base / 4, 1.5))]
        worthy = worthy or [each.suspect for each in scores if each.alignment > _IN_SOME_HEADS]
        screen, known = case.screen(case.starts[0]), len(self.finalists)
        self._settle(rank(screen, state, worthy[:_FINALISTS]), screen)
        return len(self.finalists) > known

    @property
    def _wrong_share(self) -> float:
        return float(np.isin(self.case.wide.rows, self.left.bad_rows).mean())

    @staticmethod
    def _at_noise(scores: Sequence[Score]) -> bool:
        return any(score.square < _AT_NOISE for score in scores)

    def _settle(self, scores: list[Score], screen: Trial) -> None:
        """Give the best screened suspects their scope and their numbers, and add them to the finalists."""
        if not self._at_noise([*self.finalists, *scores[:1]]):
            scores = sorted(
                scores + rank(screen, self.state, self._narrowed(scores, screen)), key=lambda score: score.order
            )
        wide, state = self.case.wide, self.state
        settled = self._in_best_scopes(self._leaders(scores, screen.loss(state)))
        if self.case.deep:  # fitting is dear there, and a true fault gains far more on the wrong rows
            enough = wide.loss(state) - GAIN * self._wrong_share
            settled = [score for score in settled if score.loss < enough]
        least = min((score.loss for score in settled), default=0)
        tidied = [
            tidy(wide, state, each.suspect) if each.loss < least + max(1, least) else each.suspect for each in settled
        ]
        settled = rank(wide, state, [each for each in tidied if not each.degenerate], fitted=True)
        self.finalists = sorted(self.finalists + settled, key=lambda score: score.order)

    def _narrowed(self, scores: list[Score], screen: Trial) -> list[Suspect]:
        """The suspects that point the right way, in fewer heads or layers."""
        best = sorted(scores, key=lambda score: -score.alignment)[:4]
        aligned = [each.suspect for each in best if each.alignment > 0.1]
        if self.case.deep and not screen.start:  # on a few early rows, much points the right way by chance
            least = 0.15 * self._wrong_share
            again = rank(self.case.wide, self.state, aligned, fitted=True)
            aligned = [each.suspect for each in again if each.alignment > least]
        narrowed = [part for each in aligned for part in head_scopes(each, self.case.model)]
        for each in aligned:
            if self.case.deep and each.layers is None:
                narrowed += layer_scopes(each, self.case.layers, list(self.shares)[:LIKELY_LAYERS])
        return narrowed

    def _leaders(self, scores: list[Score], base: float) -> list[Suspect]:
        """Those far behind the best cannot tie with it; in a cheap region they may still be half of a pair."""
        scores = [score for score in scores if score.loss < base - 0.02]
        best = scores[0].loss if scores else base
        margin = max(0.3, (base - best) * (0.3 if self.case.deep else 0.7))
        close = [score.suspect for score in scores if score.loss < best + margin]
        level = sum(score.loss < best + 0.05 for score in scores)
        return close[: max(_FINALISTS // (1 + self.case.deep), min(level, 24))]

    def _in_best_scopes(self, suspects: list[Suspect]) -> list[Score]:
        plain = rank(self.case.wide, self.state, suspects, fitted=True)
        scoped = rank(self.case.wide, self.state, list(_scopes(self.left, plain)), fitted=True)
        result = []
        for score in plain:
            own = [each for each in scoped if each.suspect.edits is score.suspect.edits]
            for each in sorted(own, key=lambda each: (each.suspect.tailored, each.suspect.restrictions)):
                if each.loss < score.loss - 0.03:
                    score = each
            result.append(score)
        return result


def _scopes(case: Case, scores: list[Score]) -> Iterator[Suspect]:
    """Narrower scopes for suspects that mend some rows or heads and leave or make error in others."""
    rows: list[Rows | None] = [None]
    for scope in row_scopes(case.replay.run, case.onsets):
        selected = scope.select(case.replay.run)
        if selected[case.bad_rows[0]] and (len(case.focus) > 1 or selected[case.bad_rows].all()):
            rows.append(scope)
    if len(case.focus) == 1 and len(case.bad_rows) < len(case.failure.bad_rows) - 1:
        listed = case.bad_rows
        rows.append(Rows(f"only at {counted('position', listed)}", lambda run: np.isin(run.positions, listed), True))
    for score in scores:
        if score.square > 1:
            for some, heads in product(rows, {score.suspect.heads, case.bad_heads or score.suspect.heads}):
                if some or heads != score.suspect.heads:
                    yield replace(score.suspect, rows=some, heads=heads)
