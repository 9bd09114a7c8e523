"""Scores many hypotheses at once on some rows of one captured node."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.analysis.causes.suspect import State, changes_of
from layerdiff.analysis.judge import whitened
from layerdiff.analysis.replay import Replay
from layerdiff.graph.attention import Cache
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.plan import Changes, Fixed, Pin
from layerdiff.numerics.formats import Array

_SAMPLES = 4
_LANE_BUDGET = 1 << 23  # values of one node, over all hypotheses
_MOST_LOGITS = 2048


class OutOfTime(Exception):
    """The time budget for naming causes is spent."""


@dataclass(frozen=True)
class Deadline:
    seconds: float
    start: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(seconds, time.monotonic())

    @property
    def spent(self) -> float:
        return (time.monotonic() - self.start) / self.seconds if self.seconds else 1.0

    def check(self) -> None:
        if self.spent >= 1:
            raise OutOfTime


def column_limit(replay: Replay, target: str, bad_channels: Array) -> int | None:
    """A part of the vocabulary is enough, where the error shows in that part."""
    wide = replay.observed[target].columns > _MOST_LOGITS and target == "logits"
    return _MOST_LOGITS if wide and bad_channels[:_MOST_LOGITS].mean() >= bad_channels.mean() / 2 else None


def settled_values(replay: Replay, names: Collection[str], rows: Array) -> dict[str, Pin]:
    """Pins for what later nodes read from `names`: captured where there is a capture, computed elsewhere."""
    wanted = {}
    for name in names:
        observation = replay.observed.get(name)
        if not (observation and observation.covers(rows)):
            wanted[name] = rows
    return {name: Fixed(rows, values) for name, values in replay.evaluator.as_read(wanted)}


class Trial:
    """Only the nodes in `focus` are edited.

    The engine is taken to have the faults `given`: their noise is the unit of error and, with `start`, they alone
    shape the earlier rows.
    """

    def __init__(
        self,
        replay: Replay,
        target: str,
        rows: Array,
        focus: Collection[str],
        deadline: Deadline,
        columns: int | None = None,
        start: int = 0,
        given: State = (),
    ) -> None:
        self.replay, self.target, self.rows, self.focus = replay, target, rows, set(focus)
        self.deadline, self.columns, self.start = deadline, columns, start
        self._recent: dict[State, Array] = {}
        observation = replay.observed[target]
        self.observed = observation.select(rows)[:, :columns]
        self.judged = observation.judged(rows)
        self._known = replay.edited(self.changes(given))
        ((_, self.yardstick),) = self._known.yardsticks({target: rows}, _SAMPLES, columns)
        graph, pins = replay.graph, dict[str, Pin](replay.observed)
        outside = {source for name in focus for source in graph[name].inputs if graph[source].width} - self.focus
        pins |= settled_values(replay, outside, replay.run.positions[: replay.run.call_stop[rows[-1]]])
        self.evaluator = Evaluator(graph, replay.store, replay.run, pins)
        self._pin_start(name for name in focus if isinstance(graph[name].operation.core, Cache))

    def _pin_start(self, names: Iterable[str]) -> None:
        """Whatever reads these nodes' rows before `start` finds them ready, so that no hypothesis computes them."""
        pins = self.evaluator.pins
        new = [name for name in names if name not in pins and name != self.target and self.replay.graph[name].width]
        if self.start and new:
            settled = settled_values(self._known, set(new), np.arange(self.start))
            self.evaluator = replace(self.evaluator, pins={**pins, **settled})

    def changes(self, state: State) -> Changes:
        return changes_of(state, self.replay.graph, self.focus)

    def outputs(self, variants: Sequence[Changes], evaluator: Evaluator | None = None) -> Array:
        """`[variants, rows, columns]`"""
        self.deadline.check()
        changed = (node for changes in variants for node in changes.values())
        self._pin_start(node.inputs[index] for node in changed for index in node.operation.spanning)
        ((_, values),) = (evaluator or self.evaluator).variants({self.target: self.rows}, variants, self.columns)
        return values[..., : self.observed.shape[1]]

    def errors(self, states: Sequence[State]) -> Array:
        """`[states, rows, columns]`, in units of noise."""
        known = self._recent
        missing = [state for state in dict.fromkeys(states) if state not in known]
        known |= zip(missing, self.errors_of([self.changes(state) for state in missing]), strict=True)
        result = np.stack([known[state] for state in states])
        self._remember({state: known.pop(state) for state in dict.fromkeys(states)})
        return result

    def loss(self, state: State) -> float:
        return loss(self.errors([state])[0])

    def _remember(self, errors: dict[State, Array]) -> None:
        """The search asks for the same states again and again, and each costs a pass through the region."""
        kept = max(_LANE_BUDGET // self.observed.size, 2)
        self._recent = dict(list((self._recent | errors).items())[-kept:])

    def each_error(self, states: Sequence[State]) -> Iterator[tuple[int, Array]]:
        """Each state's index and error, in any order, holding few at a time."""
        variants = [self.changes(state) for state in states]
        # One hypothesis that looks ahead makes its whole batch compute up to the end of the call.
        ahead = [any(node.operation.looks_ahead for node in changes.values()) for changes in variants]
        for group in (False, True):
            indices = [index for index, each in enumerate(ahead) if each == group]
            yield from zip(indices, self.errors_of([variants[index] for index in indices], group), strict=True)

    def errors_of(self, variants: Sequence[Changes], ahead: bool = False) -> Iterator[Array]:
        """The error `[rows, columns]` of each, computed in batches."""
        size = self._batch_size(ahead)
        for first in range(0, len(variants), size):
            yield from self.whiten(self.outputs(variants[first : first + size]))

    def whiten(self, outputs: Array) -> Array:
        errors = whitened(self.observed, outputs, self.yardstick.spread)
        return errors if self.judged is None else errors * self.judged

    def distance(self, first: Array, second: Array) -> float:
        """The mean square between two outputs, in units of noise."""
        errors = whitened(first, second, self.yardstick.spread)
        return float(row_squares(errors if self.judged is None else errors * self.judged).mean())

    def on_other_calls(self, states: Sequence[State]) -> Array:
        """The outputs `[states, rows, columns]` had the same tokens come in other calls."""
        run = self.replay.run
        calls = np.searchsorted(
            np.unique([len(run) // 4, len(run) // 2, len(run) - 3, len(run) - 2]).clip(1), run.positions, "right"
        )
        other = replace(run, calls=np.unique(calls, return_inverse=True)[1])
        return self.outputs([self.changes(state) for state in states], replace(self.replay.evaluator, run=other))

    def _batch_size(self, ahead: bool) -> int:
        run, nodes = self.replay.run, [self.replay.graph[name] for name in self.focus]
        rows = len(self.rows)
        if ahead or any(node.operation.spanning for node in nodes):
            rows = max(rows, int(run.call_stop[self.rows[-1]] if ahead else self.rows[-1] + 1) - self.start)
        widest = max(
            min(node.width, self.columns or node.width)
            if node.role == "logits"
            else node.width or node.heads * len(run)
            for node in nodes
        )
        return max(_LANE_BUDGET // (rows * widest), 2)


def row_squares(errors: Array) -> Array:
    """The mean square of each row of errors."""
    squares: Array = np.einsum("...j,...j->...", errors, errors) / errors.shape[-1]
    return squares


def loss(errors: Array) -> float:
    """Logarithmic in each row, so that mending some rows counts while another fault still spoils the rest."""
    return float(np.log1p(row_squares(errors)).mean())
