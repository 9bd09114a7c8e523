"""One failing node: where its fault may lie, which rows to try hypotheses on, and the evidence for solvers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from layerdiff.analysis.causes.candidates import list_suspects
from layerdiff.analysis.causes.suspect import State, Suspect
from layerdiff.analysis.causes.trial import Deadline, Trial, column_limit, row_squares
from layerdiff.analysis.judge import LINE_LIMIT, Comparison, compare, tally, whole_limit
from layerdiff.analysis.replay import Replay
from layerdiff.faults.definition import Evidence, Fault, Site
from layerdiff.graph.attention import Cache
from layerdiff.graph.node import Graph
from layerdiff.graph.operations import Add
from layerdiff.graph.plan import Changes
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import Array

_WIDE_ROWS = 96
_CONFIRMING_SAMPLES = 5
_JUMP = 3.0
_FAINT = 8.0  # in units of noise; below this, a few rows cannot rank suspects


@dataclass
class Case:
    replay: Replay
    model: Graph
    """The graph without the faults found so far."""
    target: str
    results: Mapping[str, Comparison]
    focus: Sequence[str]
    """The part of the target's region in which to look."""
    deadline: Deadline
    simulated: bool = False
    """Its trace was made from a known fault."""
    faults: Sequence[Fault] = ()
    """Those to try, if not all."""
    given: State = ()
    """The faults that the target's result already allows for."""
    _screens: dict[int, Trial] = field(default_factory=dict, init=False)

    @property
    def failure(self) -> Comparison:
        return self.results[self.target]

    @cached_property
    def layers(self) -> list[int]:
        return sorted({layer for name in self.focus if (layer := self.model[name].layer) is not None})

    @cached_property
    def deep(self) -> bool:
        """Whether some role occurs in the focus more than once."""
        return len({self.model[name].role for name in self.focus}) < len(self.focus)

    @cached_property
    def wrong(self) -> Array:
        """A mask over the captured rows. A few faint ones before a jump in the error are chance, and no onset."""
        wrong, ratios = self.failure.bad_rows, self.failure.row_ratios
        index, largest = np.arange(1, len(wrong)), np.maximum.accumulate(ratios)[:-1]
        quiet = (largest < LINE_LIMIT) & (np.cumsum(wrong)[:-1] < index / 4)
        jumps = index[quiet & wrong[1:] & (ratios[1:] > _JUMP * largest)]
        mask: Array = wrong & (np.arange(len(wrong)) >= jumps.max(initial=0))
        return mask

    @cached_property
    def bad_rows(self) -> Array:
        rows: Array = self.replay.observed[self.target].rows[self.wrong]
        return rows

    @cached_property
    def columns(self) -> int | None:
        return column_limit(self.replay, self.target, self.failure.bad_channels)

    @cached_property
    def sudden(self) -> bool:
        """Whether the error starts at full size, after rows that agree."""
        first, ratios = int(self.wrong.argmax()), self.failure.row_ratios
        return first > 0 and self.bad_rows[0] > 2 and bool(ratios[first] > max(_JUMP * ratios[:first].max(), 2.5))

    @cached_property
    def onsets(self) -> list[int]:
        """The positions at which the fault may begin, the most likely first."""
        rows, first = self.replay.observed[self.target].rows, int(self.bad_rows[0])
        agreeing = rows[rows < first]
        if first < (3 if self.sudden else 8):
            return []
        earliest = (
            (int(agreeing[-1]) + 1 if len(agreeing) else 3)
            if self.sudden or len(rows) < len(self.replay.run)
            else first - 3
        )
        # A fault can be too faint to show on its first rows, and rows can be missing.
        nearby = [first, first - 1] if first - earliest > 3 else range(first, earliest - 1, -1)
        sizes = list(range(first // 8 * 8, max(earliest - 8 * (not self.sudden), 7), -8))
        sizes += [earliest] * (earliest % 8 == 0)
        return [each for each in dict.fromkeys([*nearby, *sizes[:4]]) if each > 1]

    @cached_property
    def starts(self) -> list[int]:
        """For each screening, the row before which all is taken to be right."""
        run, first = self.replay.run, int(self.bad_rows[0])
        if not any(isinstance(self.model[name].operation, Cache) for name in self.focus):
            return [0]
        phase = int(run.decoding.argmax() if run.decoding[first] else run.call_start[first])
        if self.sudden:
            return list(dict.fromkeys([first if first - 1 in self.replay.observed[self.target].rows else phase, 0]))
        return list(dict.fromkeys([phase, 0]))

    @cached_property
    def wide(self) -> Trial:
        """Enough rows, right and wrong, to choose among the finalists."""
        rows = self.replay.observed[self.target].rows
        if self.deep:  # every earlier token must be computed too
            rows = rows[rows <= max(self.bad_rows[: _WIDE_ROWS // 4][-1], _WIDE_ROWS)]
        rows = np.union1d(
            spread_out(rows, _WIDE_ROWS), spread_out(self.bad_rows[self.bad_rows <= rows[-1]], _WIDE_ROWS // 3)
        )
        return self.trial(rows)

    def trial(self, rows: Array, start: int = 0) -> Trial:
        return Trial(self.replay, self.target, rows, self.focus, self.deadline, self.columns, start, self.given)

    def under(self, state: State) -> "Case":
        """What is left beside these faults. Where they mend the first wrong rows, the rest has an onset of its own."""
        first = self.wide.errors([state])[0, np.searchsorted(self.wide.rows, self.bad_rows[0])]
        if not state or row_squares(first) > LINE_LIMIT**2:
            return self
        left = self.replay.edited(self.wide.changes(state)).judge([self.target])
        return replace(self, results={**self.results, **left}, given=state) if left[self.target].fails else self

    def glance(self, start: int) -> Trial:
        """The fewest rows of a deep region that say anything: most suspects are far off even on these."""
        rows = self.replay.observed[self.target].rows
        first = self.bad_rows[0] if self.sudden and start else start
        rows = rows[rows >= first]
        return self.trial(rows[rows < max(first + 3, rows[0] + 1)], start)

    def screen(self, start: int) -> Trial:
        """A few wrong rows. In a deep region they are the first, since every row before them costs as much."""
        if start in self._screens:
            return self._screens[start]
        ratios = self.failure.row_ratios[self.wrong]
        count = 6 if np.median(ratios) > _FAINT else 12 if self.deep else 24
        if self.deep:
            rows = self.bad_rows[self.bad_rows < self.bad_rows[0] + count]
        else:
            rows = np.union1d(spread_out(self.bad_rows, count), self.bad_rows[[ratios.argmax()]])
        trial = self._screens[start] = self.trial(rows, start)
        if self.bad_heads:
            node = self.model[self.target]
            inside = np.repeat(np.isin(np.arange(node.heads), self.bad_heads), trial.observed.shape[1] // node.heads)
            trial.judged = inside if trial.judged is None else trial.judged & inside
        return trial

    @cached_property
    def bad_heads(self) -> tuple[int, ...]:
        """The heads that hold the error, if only some do."""
        node, channels = self.model[self.target], self.failure.bad_channels
        if not node.heads or len(channels) < node.width:
            return ()
        wrong = channels.reshape(node.heads, -1).any(axis=1)
        return () if wrong.all() else tuple(np.flatnonzero(wrong).tolist())

    def suspects(self, state: State, only: Sequence[Fault] = ()) -> list[Suspect]:
        """What could explain the error that is left under `state`: any of the case's faults, or `only` these."""
        node, replay = self.model[self.target], self.replay
        evidence = None if self.deep else self._evidence(state)
        site = Site(
            node,
            node.operation,
            self.model,
            replay.store,
            replay.run,
            self.onsets,
            self.failure.error,
            evidence,
            self.simulated,
            replay.precision.working,
        )
        return list_suspects(site, [self.model[name] for name in self.focus], replay.graph, only or self.faults)

    def measure(self, state: State) -> Comparison:
        """Judge the target's wide rows as if the model had these faults."""
        trial = self.wide
        replay = self.replay.edited(trial.changes(state))
        ((_, yardstick),) = replay.yardsticks({self.target: trial.rows}, _CONFIRMING_SAMPLES, self.columns)
        with np.errstate(all="ignore"):
            return compare(tally(trial.observed, yardstick, trial.judged))

    def reproduces(self, state: State) -> bool:
        """Whether these faults bring the error down to noise, and break nothing that agreed."""
        trial = self.wide
        wrong = np.isin(trial.rows, self.bad_rows)
        before, after = row_squares(trial.errors([(), state]))[:, wrong].mean(axis=1)
        # In the old unit of noise, so that a hypothesis cannot fit by making the model noisier.
        if after > before / 2.5:
            return False
        result = self.measure(state)
        left = float(np.sqrt(np.square(result.row_ratios[wrong]).mean()))
        # Not failing is too little where the fault was faint: a wrong cause could remove just enough of it.
        close = left <= whole_limit(int(wrong.sum())) / 2 or after < before / 36
        if result.excess > 1.5 or not close:
            return False
        unsure = result.fails or len(trial.rows) < len(self.replay.observed[self.target].rows)
        if unsure and self.replay.edited(trial.changes(state)).judge([self.target])[self.target].fails:
            return False
        return not self.breaks(state)

    def breaks(self, state: State) -> bool:
        """Whether these faults would have shown at a node that agrees, before the target or beside it."""
        changes = self.wide.changes(state)
        replay, layer, last = self.replay.edited(changes), self.model[self.target].layer, self.model.order[self.target]
        near = [
            name
            for name in replay.affected(changes)
            if self.model.order[name] < last or self.model[name].layer == layer
        ]
        return any(
            each.fails
            for each in replay.judge(
                name for name in near if name != self.target and not self.results[name].fails
            ).values()
        )

    def _evidence(self, state: State) -> Evidence:
        trial = self.wide
        given = trial.changes(state)
        evaluator = replace(self.replay.evaluator, graph=self.replay.graph.edited(given))

        @cache
        def value(name: str) -> Array:
            ((_, values),) = evaluator.as_read({name: self.replay.run.positions})
            return values

        # A sum or a copy hides nothing, so the evidence is carried back through it.
        node, offset = self.model[self.target], np.zeros_like(trial.observed)
        while isinstance(node.operation, Add | Cache) and node.inputs[-1] in trial.focus and node.name not in given:
            if isinstance(node.operation, Add):
                offset = offset + value(node.inputs[0])[trial.rows, : trial.observed.shape[1]]
            node = self.model[node.inputs[-1]]

        def outputs(variants: Sequence[Changes]) -> Array:
            result: Array = trial.outputs([{**given, **each} for each in variants]) - offset
            return result

        expected = trial.outputs([given])[0]
        finite = np.isfinite(trial.observed).all(axis=1) | (trial.judged is not None)
        wrong = np.isin(trial.rows, self.bad_rows)
        observed = np.nan_to_num(trial.observed, posinf=0, neginf=0) - offset
        wrong = wrong & finite if (wrong & finite).any() else wrong
        return Evidence(
            node, trial.rows, observed, np.nan_to_num(expected) - offset, trial.yardstick.spread, wrong, value, outputs
        )
