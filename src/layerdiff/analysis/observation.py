"""The captured values of one node, in the graph's layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from layerdiff.graph.node import Node
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, Format, narrowest_format
from layerdiff.numerics.rounding import Rounding
from layerdiff.trace.trace import Record

_MASKED_BELOW = -5000.0  # the mildest mask value in use is -10,000
_LARGEST_PART, _LARGEST_SAMPLE = 1 << 20, 1 << 22  # values
_FEWEST_SAMPLED = 64  # rows
_DECLARED = {"float16": FLOAT16, "bfloat16": BFLOAT16}


@dataclass(eq=False)
class Observation:
    node: Node
    label: str
    """The engine's name for it."""
    type: str
    rows: Array
    columns: int
    """Fewer than the node's width where rows are cut. For scores and probabilities, heads times tokens."""
    read: Callable[[Array], Array]
    """Gives `[indices, columns]` as float32, for ascending indices into `rows`."""
    step: float = 0.0
    window: int | None = None
    """For scores, the sliding window of their softmax."""
    records: Sequence[Record] = ()
    """What it was read from, in order of recording."""
    copies: Sequence["Observation"] = ()
    """What other ranks hold in its place, where that differs. Each goes on with its own, which counts as noise."""
    _held: tuple[Array, Array] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A worker on another machine gets the values, since it may not see the trace."""
        return vars(self) | {"read": self.load().__getitem__, "records": (), "_held": None}

    def load(self) -> Array:
        """`[rows, columns]`"""
        return self.select(self.rows)

    def select(self, rows: Array) -> Array:
        held = self._held  # another thread may release it
        if held is not None and held[0][0] <= rows[0] and rows[-1] <= held[0][-1]:
            return held[1] if len(rows) == len(held[0]) else held[1][np.searchsorted(held[0], rows)]
        return self.read(np.searchsorted(self.rows, rows))

    def hold(self, rows: Array) -> Array:
        """Select a run of rows, and keep them until `release`."""
        # What can only be read whole is not read again for each part.
        kept = self.rows if len(self.records) == 1 and not self.records[0].in_file else rows
        self._held = kept, self.select(kept)
        return self.select(rows)

    def release(self) -> None:
        self._held = None

    def over(self, factor: float) -> "Observation":
        """With its values divided by `factor`. They still count as having been stored in their format."""
        copies = [each.over(factor) for each in self.copies]
        divided = replace(self, read=lambda indices: self.read(indices) / factor, copies=copies, _held=None)
        divided.format, divided.step = self.format, self.step / factor
        return divided

    def parts(self) -> list[Array]:
        """The rows, in runs that are small enough to load."""
        return np.array_split(self.rows, min(len(self.rows) * self.columns // _LARGEST_PART + 1, len(self.rows)))

    def sample(self, also: int | None) -> Array:
        """All rows or, of a large tensor, evenly spread ones and the row `also`."""
        rows = spread_out(self.rows, max(_LARGEST_SAMPLE // self.columns, _FEWEST_SAMPLED))
        return np.union1d(rows, self.rows[self.rows == also])

    @cached_property
    def finite(self) -> bool:
        """Whether all the values that mean anything are."""
        return all(
            np.isfinite(self.select(rows)).all(where=True if (judged := self.judged(rows)) is None else judged)
            for rows in self.parts()
        )

    @cached_property
    def format(self) -> Format:
        """The narrowest format that the declared type or the values themselves show."""
        values = self.select(self.parts()[-1])
        sample = values.reshape(-1)[:: max(values.size // 512, 1) | 1]
        sample = sample[np.isfinite(sample) & (sample != 0)]
        if self.node.role == "scores":
            sample = sample[sample > _MASKED_BELOW]
        declared = _DECLARED.get(self.type, FLOAT32)
        if len(set(sample[:64].tolist())) < 6:  # constants fit any format
            return declared
        shown = _printed_format(sample, self.step) if self.step else narrowest_format(np.ascontiguousarray(sample))
        return min(declared, shown, key=lambda each: each.bits)

    @cached_property
    def complete(self) -> bool:
        if self.node.role == "scores":
            return not any((self._masked(self.select(rows)) & self._causal(rows)).any() for rows in self.parts())
        return self.columns >= self.node.width

    def covers(self, rows: Array) -> bool:
        """Whether these rows were captured in full, so that nothing before them need be computed."""
        return bool(np.isin(rows, self.rows).all()) and self.complete

    def judged(self, rows: Array) -> Array | None:
        """Which values of these rows mean anything, unless all do. Engines leave anything in masked scores."""
        if self.node.role != "scores":
            return None
        tokens = self.columns // self.node.heads
        visible = self._causal(rows)
        if self.window:
            visible &= np.tile(np.arange(tokens) > rows[:, None] - self.window, self.node.heads)
        known: Array = visible & ~self._masked(self.select(rows))
        return known

    def pinned(self, rows: Array, keys: int, rounding: Rounding) -> tuple[Array, Array | None]:
        values = self.select(rows)
        known = ~self._masked(values) if self.node.role == "scores" else None
        lanes = rounding.stored(values[None], self.format, self.step)
        if self.node.operation.copies:
            lanes = rounding.from_cache(lanes, self.format)
        if self.copies and known is None:
            lanes = rounding.moved(lanes, np.abs([copy.select(rows) - values for copy in self.copies]).max(axis=0))
        return lanes, known

    def _causal(self, rows: Array) -> Array:
        return np.tile(np.arange(self.columns // self.node.heads) <= rows[:, None], self.node.heads)

    @staticmethod
    def _masked(scores: Array) -> Array:
        """Mask values: hugely negative, and (unlike the scores of a broken engine) not varied in size."""
        low: Array = scores < _MASKED_BELOW
        finite = scores[low & np.isfinite(scores)]
        if finite.size and finite.min() / 1.2 < finite.max() and (scores > -_MASKED_BELOW).any():
            return scores < -1e8
        return low


def with_copies(
    observed: Mapping[str, Observation], copies: Mapping[str, Sequence[Observation]]
) -> dict[str, Observation]:
    return {name: replace(each, copies=copies[name]) if name in copies else each for name, each in observed.items()}


def _printed_format(values: Array, step: float) -> Format:
    """The format whose grid printed values lie on, where enough of them have digits to spare to tell."""
    for each in (BFLOAT16, FLOAT16):
        telling = np.abs(values) * 2.0**-each.bits > 3 * step
        if telling.sum() >= 8 and (np.abs(each.round(values) - values) <= 0.51 * step + 1e-7 * np.abs(values)).all():
            return each
    return FLOAT32
