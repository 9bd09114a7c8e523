"""Searches one failing region for the faults that reproduce it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerdiff.analysis.causes.case import Case
from layerdiff.analysis.causes.lookalikes import lookalikes
from layerdiff.analysis.causes.ranking import rank, tidy
from layerdiff.analysis.causes.screening import GAIN, LIKELY_LAYERS, Screening
from layerdiff.analysis.causes.suspect import BETWEEN_TOKENS, COMMON, IN_ONE_OPERATION, RARE, State, Suspect
from layerdiff.analysis.causes.trial import row_squares

_MOST_FAULTS = 4
_MOST_SCREENINGS = 7
_MOST_TWINS = 3
_CLEAR_SHARE = 2.5  # times an even one
_BEYOND_CHANCE = 1000.0  # a wrong cause does not lower the mean square by this factor


@dataclass
class Search:
    """Adds faults one at a time, until together they reproduce the error."""

    case: Case
    best: State = ()
    """The state with the least error so far."""
    _best_loss: float = np.inf
    _screenings: dict[State, Screening] = field(default_factory=dict)

    @property
    def effects(self) -> dict[str, float]:
        """For each fault that was tried by itself, the largest effect of any variant, in units of noise."""
        return self._screening(()).effects

    def run(self, hints: Sequence[Suspect]) -> State | None:
        """Faults that together reproduce the error. `hints` are those found elsewhere."""
        case = self.case
        self._best_loss = case.wide.loss(())
        if case.deep and not case.wide.observed.any():  # too many faults give zeros, and so does an unfilled buffer
            return None
        if hinted := self._from_hints(hints):
            if case.reproduces(hinted):
                return hinted
            if found := self._descend(hinted, COMMON):
                return found
        if case.deep:
            return next(filter(None, self._deep_attempts()), None)
        return self._descend((), COMMON) or self._descend((), RARE, width=3)

    def rivals(self, others: State, state: State) -> list[Suspect]:
        """Every suspect that could stand alone in the place of `state`, beside the `others`."""
        case, screening = self.case, self._screening(others)
        if case.deep:
            return [*(score.suspect for score in screening.finalists), *lookalikes(case, others, state)]
        before, after = row_squares(case.wide.errors([others, (*others, *state)])).mean(axis=1)
        doubt = after > before / _BEYOND_CHANCE or len(state) > 1
        doubt |= any(each.tailored or each.restrictions or each.partial for each in state)
        doubt |= len(case.wide.rows) == 1 and any(each.family for each in state)  # one row confirms no fitted number
        return [score.suspect for score in screening.up_to(RARE if doubt else COMMON)]

    def _screening(self, state: State) -> Screening:
        return self._screenings.setdefault(state, Screening(self.case, state))

    def _deep_attempts(self) -> Iterator[State | None]:
        """Each suspect costs a pass through many layers, so the likeliest go first."""
        case, screening = self.case, self._screening(())

        def in_layers(layers: list[int], suspects: list[Suspect]) -> Iterator[State | None]:
            # A fault of one layer can look nothing like the same fault in all.
            return (self._descend((), COMMON) for layer in layers if screening.in_layer(layer, suspects))

        if case.replay.observed[case.target].rows[0] == 0 < case.bad_rows[0]:
            yield self._descend((), BETWEEN_TOKENS)
        yield self._descend((), COMMON)
        layers = list(screening.shares)
        clear = sum(screening.shares[layer] > min(_CLEAR_SHARE / len(layers), 0.4) for layer in layers[:1])
        common = [each for each in screening.suspects if not each.rare]
        yield from in_layers(layers[:clear], common)
        yield self._descend((), IN_ONE_OPERATION)
        yield from in_layers(layers[clear:LIKELY_LAYERS], common)
        yield self._descend((), RARE)
        yield from in_layers(layers[:1], [each for each in screening.suspects if each.rare])
        yield from in_layers(layers[LIKELY_LAYERS:], [each for each in common if _usual_in_one_layer(each)])

    def _note(self, state: State) -> None:
        value = self.case.wide.loss(state)
        if value < self._best_loss - GAIN * max(len(state) - len(self.best), 0):
            self.best, self._best_loss = state, value

    def _from_hints(self, hints: Sequence[Suspect]) -> State:
        """The faults found elsewhere that help here too, tried on every operation that can have them."""
        if not hints:
            return ()
        pool, here = [], self.case.suspects((), list({hint.fault.id: hint.fault for hint in hints}.values()))
        for hint in hints:
            pool.append(replace(hint, layers=None))
            for suspect in here:
                same_family = hint.family and suspect.family and suspect.family.name == hint.family.name
                same = suspect.at(hint.value) if same_family else suspect
                if same.key == hint.key and not same.solved:
                    pool.append(replace(same, rows=hint.rows, heads=hint.heads, detail=hint.detail))
        wide = self.case.wide
        state: State = ()
        while pool and (best := rank(wide, state, pool, fitted=True)[0]).loss < wide.loss(state) - GAIN:
            state = (*state, best.suspect)
            pool = [each for each in pool if each.key != best.suspect.key]
        self._note(state)
        return state

    def _descend(self, state: State, tier: int, width: int = 1) -> State | None:
        """Build on `state` with each of the `width` best faults."""
        current, tried = self.case.wide.loss(state), set[str]()
        finalists = self._screening(state).up_to(tier)
        for score in finalists:
            if len(tried) == width or score.loss > current - (GAIN if state else 0.02):
                break
            if score.suspect.fault.id in tried:
                continue
            tried.add(score.suspect.fault.id)
            grown = self._refit((*state, score.suspect))
            self._note(grown)
            # One that fits as well in fewer operations may spare a node that agrees.
            twins = [each for each in finalists if each is not score and each.square < min(1.2 * score.square, 4)]
            for each in (grown, *((*state, twin.suspect) for twin in twins[:_MOST_TWINS])):
                if self.case.reproduces(each):
                    return each
            promising = score.loss < current - GAIN * (1 + len(state) + 2 * self.case.deep)
            promising &= len(grown) < _MOST_FAULTS and len(self._screenings) < _MOST_SCREENINGS
            # Rare faults come in pairs too seldom to pay for looking.
            further = tier if not score.suspect.rare and len(tried) == 1 and not state else COMMON
            if promising and (found := self._descend(grown, further)):
                return found
        return None

    def _refit(self, state: State) -> State:
        """A number that was fitted while another fault was at large is off."""
        for index in list(range(len(state))) * 2 if len(state) > 1 else ():
            others = state[:index] + state[index + 1 :]
            state = (*state[:index], tidy(self.case.wide, others, state[index]), *state[index + 1 :])
        return state


def _usual_in_one_layer(suspect: Suspect) -> bool:
    """Within a layer, a weight goes wrong by itself, and an operation together with its twins."""
    by_itself = suspect.fault.kind in ("weight_layout", "weight_source", "bias") and len(suspect.edits) == 1
    return by_itself or not suspect.partial
