"""Searches one failing region for the faults that reproduce it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from layerdiff.analysis.causes.candidates import head_scopes, layer_scopes, row_scopes
from layerdiff.analysis.causes.case import Case
from layerdiff.analysis.causes.depth import layer_shares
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
_MOST_TWINS = 3
_LIKELY_LAYERS = 4
_CLEAR_SHARE = 2.5  # times an even one
_IN_SOME_HEADS = 0.5  # the least alignment of a fault that is right but for its heads
_GAIN = 0.25  # the least drop in loss that is worth building on
_BEYOND_CHANCE = 1000.0  # a wrong cause does not lower the mean square by this factor


def _usual_in_one_layer(suspect: Suspect) -> bool:
    """Within a layer, a weight goes wrong by itself, and an operation together with its twins."""
    by_itself = suspect.fault.kind in ("weight_layout", "weight_source", "bias") and len(suspect.edits) == 1
    return not suspect.rare and (by_itself or not suspect.partial)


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
    _shares: dict[State, dict[int, float]] = field(default_factory=dict)
    _cases: dict[State, Case] = field(default_factory=dict)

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
        if case.deep:
            return next(filter(None, self._deep_attempts()), None)
        return self._descend((), 0) or self._descend((), 2, width=3)

    def _deep_attempts(self) -> Iterator[State | None]:
        """Each suspect costs a pass through many layers, so the likeliest go first."""
        case = self.case
        if case.replay.observed[case.target].rows[0] == 0 < case.bad_rows[0]:
            yield self._descend((), BETWEEN_TOKENS)
        yield self._descend((), 0)
        # A fault of one layer can look nothing like the same fault in all.
        shares = self._layer_shares(())
        layers = list(shares)
        clear = sum(shares[layer] > min(_CLEAR_SHARE / len(layers), 0.4) for layer in layers[:2])
        common = [each for each in self._all(()) if not each.rare]
        yield from (self._in_layer(layer, common) for layer in layers[:clear])
        yield self._descend((), 1)
        yield from (self._in_layer(layer, common) for layer in layers[clear:_LIKELY_LAYERS])
        yield self._descend((), 2)
        yield from (self._in_layer(layer, [each for each in self._all(()) if each.rare]) for layer in layers[:1])
        usual = [each for each in common if _usual_in_one_layer(each)]
        yield from (self._in_layer(layer, usual) for layer in layers[_LIKELY_LAYERS:])

    def _in_layer(self, layer: int, suspects: list[Suspect]) -> State | None:
        case = self.case
        in_layers = (each for each in suspects if any(role not in case.model for role in each.edits))
        pool = [replace(each, layers=frozenset({layer})) for each in in_layers]
        glance = case.glance(case.starts[0])
        scores, base = rank(glance, (), pool, rough=True), loss(glance.errors([()])[0])
        worthy = [each for each in scores if each.loss < base - max(_GAIN, min(base / 4, 1.5))][:_FINALISTS]
        worthy = worthy or [each for each in scores if each.alignment > _IN_SOME_HEADS][:_FINALISTS]
        if not worthy:
            return None
        screen = case.screen(case.starts[0])
        finalists = self._settle((), rank(screen, (), [score.suspect for score in worthy]), screen)
        self._finalists[()] = sorted(self._finalists[()] + finalists, key=lambda score: score.order)
        return self._descend((), 0) if finalists else None

    def _layer_shares(self, state: State) -> dict[int, float]:
        if state not in self._shares:
            case = self._left(state)
            self._shares[state] = layer_shares(case.screen(case.starts[0]), state, case.layers)
        return self._shares[state]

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
        layers = {case.model[name].layer for name in case.wide.changes(state)}
        scope = state[0].layers if layers.issuperset(case.layers) or layers == {None} else frozenset(layers)
        alike = [replace(each, layers=scope) for each in alike[:_MOST_LOOKALIKES]]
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
        pool, here = [], self.case.suspects((), list({hint.fault.id: hint.fault for hint in hints}.values()))
        for hint in hints:
            pool.append(replace(hint, layers=None))
            for suspect in here:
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
            # One that fits as well in fewer operations may spare a node that agrees.
            twins = [each for each in finalists if each is not score and each.square < min(1.2 * score.square, 4)]
            for each in (grown, *((*state, twin.suspect) for twin in twins[:_MOST_TWINS])):
                if self.case.reproduces(each):
                    return each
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
            # One number fitted twice, in two scopes, can follow almost any error.
            fitted = [each for each in state if each.family]
            self._suspects[state] = [
                each
                for each in self._left(state).suspects(state)
                if not any(each.fault is one.fault and each.edits.keys() & one.edits.keys() for one in fitted)
            ]
        return self._suspects[state]

    def _left(self, state: State) -> Case:
        if state not in self._cases:
            self._cases[state] = self.case.under(state)
        return self._cases[state]

    def _choose(self, state: State, tier: int) -> list[Score]:
        """The finalists on top of `state`, best first."""
        done = self._tiers.get(state, BETWEEN_TOKENS - 1)
        if done >= tier:
            return self._finalists[state]
        case, known = self._left(state), self._finalists.get(state, [])
        pool = [each for each in self._all(state) if done < each.tier(case.deep) <= tier]
        finalists = list(known)
        for start in case.starts if len(self._finalists) < 2 or not case.deep else case.starts[:1]:
            worthy = shortlist(case.glance(start), state, pool, _SHORTLIST) if case.deep and pool else pool
            scores = rank(case.screen(start), state, worthy)
            if not state:
                self.effects |= {each.fault.id: np.inf for each in set(pool) - set(worthy)}
                for score in scores:
                    fault_id = score.suspect.fault.id
                    effect = np.inf if score.suspect.family and case.bad_rows[-1] > 0 else score.effect
                    self.effects[fault_id] = max(self.effects.get(fault_id, 0), effect)
            finalists += self._settle(
                state, scores, case.screen(start), narrow=all(each.square > 2 for each in finalists)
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
            layers = case.layers if case.deep and any(each.suspect.layers is None for each in aligned) else []
            likely = list(self._layer_shares(state))[:_LIKELY_LAYERS] if layers else []
            narrowed = [
                part
                for each in aligned
                for part in (*head_scopes(each.suspect, case.model), *layer_scopes(each.suspect, layers, likely))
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
        scoped = rank(case.wide, state, list(_scopes(self._left(state), plain)), fitted=True)
        result = []
        for score in plain:
            own = [each for each in scoped if each.suspect.edits is score.suspect.edits]
            for each in sorted(own, key=lambda each: (each.suspect.tailored, each.suspect.restrictions)):
                if each.loss < score.loss - 0.03:
                    score = each
            result.append(score)
        if case.deep:  # fitting is dear there, and a true fault gains far more on the wrong rows
            enough = self._loss(state) - _GAIN * np.isin(case.wide.rows, self._left(state).bad_rows).mean()
            result = [score for score in result if score.loss < enough]
        least = min((score.loss for score in result), default=0)
        tidied = [
            tidy(case.wide, state, each.suspect) if each.loss < least + max(1, least) else each.suspect
            for each in result
        ]
        if not any(each.family for each in tidied):
            return result
        return rank(case.wide, state, [each for each in tidied if not each.degenerate], fitted=True)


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
