"""The input of a model, and how it was divided into forward calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerdiff.numerics.formats import Array


@dataclass(frozen=True, eq=False)
class Run:
    """One sequence. Row `i` of every value belongs to the token at position `i`."""

    tokens: Array
    calls: Array
    """For each token, the forward call that processed it, counted from 0."""

    @classmethod
    def from_calls(cls, calls: Sequence[Sequence[int]]) -> "Run":
        tokens = np.array([token for call in calls for token in call], np.int64)
        return cls(tokens, np.repeat(np.arange(len(calls)), [len(call) for call in calls]))

    def __len__(self) -> int:
        return len(self.tokens)

    def as_calls(self) -> list[list[int]]:
        return [self.tokens[rows].tolist() for rows in self.call_rows]

    @cached_property
    def positions(self) -> Array:
        return np.arange(len(self))

    @cached_property
    def call_lengths(self) -> Array:
        return np.bincount(self.calls)

    @cached_property
    def last_rows(self) -> Array:
        """The last row of each call."""
        return np.flatnonzero(np.diff(self.calls, append=-1))

    @cached_property
    def call_rows(self) -> list[Array]:
        """The rows of each call."""
        return np.split(self.positions, self.last_rows[:-1] + 1)

    @cached_property
    def call_start(self) -> Array:
        """For each token, the first position of its call."""
        return np.searchsorted(self.calls, self.calls)

    @cached_property
    def call_stop(self) -> Array:
        """For each token, the position after its call."""
        return np.searchsorted(self.calls, self.calls, side="right")

    @cached_property
    def decoding(self) -> Array:
        """For each token, whether it came alone, after the first call."""
        alone: Array = (self.call_stop - self.call_start == 1) & (self.calls > 0)
        return alone


def spread_out(rows: Array, count: int) -> Array:
    """At most `count` of the rows, evenly."""
    return rows.take(np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int))
