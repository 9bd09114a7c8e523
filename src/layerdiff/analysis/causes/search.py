"""Searches one failing region for the faults that reproduce it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from layerdiff.analysis.causes.candidates import head_scopes, layer_scopes, row_scopes
from layerdiff.analysis.causes.case import Case
from layerdiff.analysis.causes.lookalikes import one_layer_case
from layerdiff.analysis.causes.ranking import Score, rank, shortlist, tidy
from layerdiff.analysis.causes.suspect import BETWEEN_TOKENS, Rows, State, Suspect
from layerdiff.analysis.causes.trial import Trial, loss, row_squares
from layerdiff.faults.wording import counted

_MOST_FAULTS = 4
_MOST_SCREENINGS = 7
_SHORTLIST = 18
_FINALISTS = 8
_MOST_LOOKALIKES = 12
_GAIN = 0.25  # the least drop in loss that is worth building on
_BEYOND_CHANCE = 1000.0  # a wrong cause does not lower the mean square by this factor


def _suits_one_layer(suspect: Suspect, case: Case) -> bool:
    """Within a layer, a weight goes wrong by itself, and an operation together with its twins."""
    by_itself = suspect.fault.kind in ("weight_layout", "weight_source", "bias") and len(suspect.edits) == 1
    in_layers = any(role not in case.model for role in suspect.edits)
    return in_layers and not suspect.rare and (by_itself or not suspect.partial)


@dataclass
class Search:
    """Screens on a few rows, settles scope and numbers on many, and adds faults one at a time."""

    case: Case
    best: State = ()
    """The state with the least error so far."""
    best_loss: float = np.inf
    effects: dict[str, float] = field(default_factory=dict)
    """For each fault that was tried, the largest effect of any variant, in units of noise."""
    _finalists: dict[State, list[Score]] = field(default_factory=dict)
    _tiers: dict[State, int] = field(default_factory=dict)
    _suspects: dict[State, list[Suspect]] = field(default_factory=dict)
    _screens: dict[int, Trial] = field(default_factory=dict)

    def run(self, hints: Sequence[Suspect]) -> State | None:
        """Faults that together reproduce the error. `hints` are those found elsewhere."""
        case = self.case
        self.best_loss = self._loss(())
        if case.deep and not case.wide.observed.any():  # too many faults give zeros, and so does an unfilled buffer
            return None
        if hinted := self._from_hints(hints):
            if case.reproduces(hinted):
                return hinted
            if found := self._descend(hinted, 0):
                return found
        first_agrees = case.replay.observed[case.target].rows[0] == 0 < case.bad_rows[0]
        if case.deep and first_agrees and (found := self._descend((), BETWEEN_TOKENS)):
            return found
        if case.deep:
            return self._descend((), 0) or self._descend((), 1) or self._layer_by_layer() or self._descend((), 2)
        return self._descend((), 0) or self._descend((), 2, width=3)

    def rivals(self, others: State, state: State) -> list[Suspect]:
        """Every suspect that could stand alone in the place of `state`, beside the `others`."""
        case = self.case
        if not case.deep:
            before, after = row_squares(case.wide.errors([others, (*others, *state)])).mean(axis=1)
            doubt = after > before / _BEYOND_CHANCE or len(state) > 1
            doubt |= any(each.tailored or each.restrictions or each.partial for each in state)
            return [score.suspect for score in self._choose(others, 2 * doubt)]
        small = one_layer_case(case, others, state)
        alike = [score.suspect for score in Search(small)._choose((), 2) if not score.suspect.tailored] if small else []
        alike = [each for index, each in enumerate(alike) if sum(one.fault is each.fault for one in alike[:index]) < 3]
        alike = [replace(each, layers=state[0].layers) for each in alike[:_MOST_LOOKALIKES]]
        scores = rank(case.wide, others, alike, fitted=True)
        base, least = self._loss(others), self._loss((*others, *state))
        near = [tidy(case.wide, others, each.suspect) for each in scores if each.loss < (base + least) / 2]
        return [
            *(score.suspect for score in self._finalists.get(others, ())),
            *(each for each in near if not each.degenerate),
        ]

    def _loss(self, state: State) -> float:
        return loss(self.case.wide.errors([state])[0])

    def _note(self, state: State, value: float) -> None:
        if value < self.best_loss - _GAIN * max(len(state) - len(self.best), 0):
            self.best, self.best_loss = state, value

    def _from_hints(self, hints: Sequence[Suspect]) -> State:
        """The faults found elsewhere that help here too, tried on every operation that can have them."""
        if not hints:
            return ()
        pool = []
        for hint in hints:
            pool.append(replace(hint, layers=None))
            for suspect in self._all(()):
                same = (
                    suspect.at(hint.value)
                    if hint.family and suspect.family and suspect.family.name == hint.family.name
                    else suspect
                )
                if same.key == hint.key and not same.solved:
                    pool.append(replace(same, rows=hint.rows, heads=hint.heads, detail=hint.detail))
        state: State = ()
        current = self.best_loss
        while pool and (best := rank(self.case.wide, state, pool, fitted=True)[0]).loss < current - _GAIN:
            state, current = (*state, best.suspect), best.loss
            pool = [each for each in pool if each.key != best.suspect.key]
        self._note(state, current)
        return state

    def _descend(self, state: State, tier: int, width: int = 1) -> State | None:
        current, tried = self._loss(state), set[str]()
        finalists = self._choose(state, tier)
        for score in finalists:
            if len(tried) == width or score.loss > current - (_GAIN if state else 0.02):
                break
            if score.suspect.fault.id in tried:
                continue
            tried.add(score.suspect.fault.id)
            grown = self._refit((*state, score.suspect))
            self._note(grown, self._loss(grown))
            if self.case.reproduces(grown):
                return grown
            promising = score.loss < current - _GAIN * (1 + len(state) + 2 * self.case.deep)
            promising &= len(grown) < _MOST_FAULTS and len(self._finalists) < _MOST_SCREENINGS
            # Rare faults come in pairs too seldom to pay for looking.
            further = tier if not score.suspect.rare and len(tried) == 1 and not state else 0
            if promising and (found := self._descend(grown, further)):
                return found
        return None

    def _refit(self, state: State) -> State:
        """A number that was fitted while another fault was at large is off."""
        for index in list(range(len(state))) * 2 if len(state) > 1 else ():
            others = state[:index] + state[index + 1 :]
            state = (*state[:index], tidy(self.case.wide, others, state[index]), *state[index + 1 :])
        return state

    def _all(self, state: State) -> list[Suspect]:
        if state not in self._suspects:
            self._suspects[state] = self.case.suspects(state)
        return self._suspects[state]

    def _screen(self, start: int) -> Trial:
        if start not in self._screens:
            self._screens[start] = self.case.screen(start)
        return self._screens[start]

    def _choose(self, state: State, tier: int) -> list[Score]:
        """The finalists on top of `state`, best first."""
        done = self._tiers.get(state, BETWEEN_TOKENS - 1)
        if done >= tier:
            return self._finalists[state]
        case, known = self.case, self._finalists.get(state, [])
        pool = [each for each in self._all(state) if done < each.tier(case.deep) <= tier]
        finalists = list(known)
        for start in case.starts if len(self._finalists) < 2 or not case.deep else case.starts[:1]:
            worthy = shortlist(case.glance(start), state, pool, _SHORTLIST) if case.deep and pool else pool
            scores = rank(self._screen(start), state, worthy)
            if not state:
                self.effects |= {each.fault.id: np.inf for each in set(pool) - set(worthy)}
                for score in scores:
                    fault_id = score.suspect.fault.id
                    effect = np.inf if score.suspect.family and case.bad_rows[-1] > 0 else score.effect
                    self.effects[fault_id] = max(self.effects.get(fault_id, 0), effect)
            finalists += self._settle(
                state, scores, self._screen(start), narrow=all(each.square > 2 for each in finalists)
            )
            if min((score.square for score in finalists), default=np.inf) < 2:
                break
        self._finalists[state] = sorted(finalists, key=lambda score: score.order)
        self._tiers[state] = tier
        return self._finalists[state]

    def _settle(self, state: State, scores: list[Score], screen: Trial, narrow: bool = True) -> list[Score]:
        """Give the best screened suspects their scope and their numbers."""
        case, base = self.case, loss(screen.errors([state])[0])
        if narrow and scores and scores[0].square > 2:
            aligned = [each for each in sorted(scores, key=lambda score: -score.alignment)[:4] if each.alignment > 0.1]
            layers = case.layers if case.deep else []
            narrowed = [
                part
                for each in aligned
                for part in (*head_scopes(each.suspect, case.model), *layer_scopes(each.suspect, layers))
            ]
            scores = sorted(scores + rank(screen, state, narrowed), key=lambda score: score.order)
        scores = [score for score in scores if score.loss < base - 0.02]
        if not scores:
            return []
        # Those far behind the best cannot tie with it; in a cheap region they may still be half of a pair.
        margin = max(0.3, (base - scores[0].loss) * (0.3 if case.deep else 0.7))
        close = [score for score in scores if score.loss < scores[0].loss + margin]
        level = sum(score.loss < scores[0].loss + 0.05 for score in close)
        leaders = [score.suspect for score in close[: max(_FINALISTS // (1 + case.deep), min(level, 24))]]
        plain = rank(case.wide, state, leaders, fitted=True)
        scoped = rank(case.wide, state, list(self._scopes(plain)), fitted=True)
        result = []
        for score in plain:
            own = [each for each in scoped if each.suspect.edits is score.suspect.edits]
            for each in sorted(own, key=lambda each: (each.suspect.tailored, each.suspect.restrictions)):
                if each.loss < score.loss - 0.03:
                    score = each
            result.append(score)
        least = min(score.loss for score in result)
        tidied = [
            tidy(case.wide, state, each.suspect) if each.loss < least + max(1, least) else each.suspect
            for each in result
        ]
        if not any(each.family for each in tidied):
            return result
        return rank(case.wide, state, [each for each in tidied if not each.degenerate], fitted=True)

    def _scopes(self, scores: list[Score]) -> Iterator[Suspect]:
        """Narrower scopes for suspects that mend some rows or heads and leave or make error in others."""
        case = self.case
        rows: list[Rows | None] = [None]
        for scope in row_scopes(case.replay.run, case.onsets):
            selected = scope.select(case.replay.run)
            if selected[case.bad_rows[0]] and (len(case.focus) > 1 or selected[case.bad_rows].all()):
                rows.append(scope)
        if len(case.focus) == 1 and len(case.bad_rows) < len(case.failure.bad_rows) - 1:
            listed = case.bad_rows
            rows.append(
                Rows(f"only at {counted('position', listed)}", lambda run: np.isin(run.positions, listed), True)
            )
        for score in scores:
            if score.square > 1:
                for some, heads in product(rows, {score.suspect.heads, case.bad_heads or score.suspect.heads}):
                    if some or heads != score.suspect.heads:
                        yield replace(score.suspect, rows=some, heads=heads)

    def _layer_by_layer(self) -> State | None:
        """In a deep region, a fault of one layer can look nothing like the same fault in all."""
        case = self.case
        screen = case.glance(case.starts[0])
        pool = [each for each in self._all(()) if _suits_one_layer(each, case)]
        base = loss(screen.errors([()])[0])
        # Engines treat the first and the last layer specially, and late layers cost least to try.
        for layer in dict.fromkeys([case.layers[0], *case.layers[::-1]]):
            scores = rank(screen, (), [replace(each, layers=frozenset({layer})) for each in pool], rough=True)
            if scores[0].loss < base - max(_GAIN, min(base / 4, 1.5)):
                wider = self._screen(case.starts[0])
                finalists = self._settle((), rank(wider, (), [score.suspect for score in scores[:_FINALISTS]]), wider)
                self._finalists[()] = sorted(self._finalists[()] + finalists, key=lambda score: score.order)
                if finalists and (found := self._descend((), 0)):
                    return found
        return None
