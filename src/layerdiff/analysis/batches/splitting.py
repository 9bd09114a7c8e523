"""Cuts the rows of one sequence out of the records of a batch. No value is read until it is wanted."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.analysis.batches.layout import Layout, input_kind, with_calls
from layerdiff.graph.batch import PADDING
from layerdiff.numerics.formats import Array
from layerdiff.trace.node_names import node_role
from layerdiff.trace.trace import Record, Trace


@dataclass(frozen=True)
class _Placed:
    """A record, seen as `[lanes, heads, rows, *tail]`."""

    record: Record
    slots: Array
    """`[lanes, rows]`: the slot that each row is of, or -1."""
    tail: tuple[int, ...]
    heads: int = 1
    by_key: bool = False
    """Whether the tail is the keys of attention."""


class Splitter:
    def __init__(self, trace: Trace, layout: Layout, head_sizes: Collection[int]) -> None:
        self._trace, self._layout = trace, layout
        self._parts: list[Record | _Placed] = []
        self.misfits: dict[str, tuple[int, ...]] = {}
        """The shapes of the records in which no axis counts the batch's tokens."""
        scopes: dict[int | None, _Scope] = {}
        for record in with_calls([each for each in trace.records if not input_kind(each)]):
            if record.name in layout.apart or record.name.startswith("weights."):
                self._parts.append(record)
                continue
            if record.call not in scopes:
                scopes[record.call] = _Scope(layout, record.call, head_sizes)
            if placed := scopes[record.call].place(record):
                self._parts.append(placed)
            else:
                self.misfits[record.name] = record.shape

    def trace_of(self, slots: Array, sequence: int, with_weights: bool = False) -> Trace:
        """The trace in which `slots` are the tokens of one sequence. It does not hold their ids."""
        layout = self._layout
        rows = np.full(len(layout.tokens) + 1, -1)
        rows[slots] = np.arange(len(slots))
        calls: dict[int | None, int | None] = {None: None}
        calls |= {call: index for index, call in enumerate(np.unique(layout.calls[slots]).tolist())}
        records = []
        for part in self._parts:
            if isinstance(part, _Placed):
                record = _cut(part, layout, slots, rows)
            elif part.name.startswith("weights."):
                record = part if with_weights else None
            else:
                record = part if part.sequence == sequence else None
            if record and record.call in calls:
                records.append(replace(record, call=calls[record.call], sequence=0))
        origin = f"{self._trace.origin} (sequence {sequence})"
        return replace(self._trace, origin=origin, records=records, calls=[], given_calls=layout.run(slots).as_calls())


class _Scope:
    """The ways in which tensors hold the slots of one call, or of the whole run."""

    def __init__(self, layout: Layout, call: int | None, head_sizes: Collection[int]) -> None:
        self.grid, self.head_sizes = layout.grid(call), head_sizes
        self.columns = layout.columns[self.grid]
        self.keys = int(self.columns.max(initial=-1)) + 1
        real = [slot for slot in self.grid.reshape(-1).tolist() if layout.owners[slot] != PADDING]
        # Engines keep the last row of each sequence: of each call, or of the last.
        self.ends = [
            np.array(list({key(slot): slot for slot in real}.values()), np.intp)
            for key in (lambda slot: (layout.owners[slot], layout.calls[slot]), lambda slot: layout.owners[slot])
        ]

    def place(self, record: Record) -> _Placed | None:
        if not self.grid.size or not record.size or "statistics" in record.attributes:
            return None
        (batch, length), shape, role = self.grid.shape, record.shape, node_role(record.name)
        by_head = (1, *shape) if len(shape) == 3 and batch == 1 else shape
        if role in ("scores", "probs") and len(shape) == 3 and batch > 1:  # with two of its axes as one
            by_head = (batch, record.size // (batch * length * shape[2]), length, shape[2])
        heads_first = math.prod(by_head) == record.size and len(by_head) == 4 and by_head[0] == batch
        if heads_first and by_head[2] == length:
            keys = not role and by_head[3] == self.keys and by_head[3] not in self.head_sizes and by_head[1] > 1
            if keys or role in ("scores", "probs"):
                return _Placed(record, self.grid, by_head[3:], by_head[1], by_key=True)
        if role in ("scores", "probs"):
            return None
        if (cache := self._whole_cache(record, by_head if heads_first else shape, role)) is not None:
            return cache
        if placed := self._rows_first(record, self.grid, self.grid.reshape(-1), self.grid.reshape(1, -1), self.grid.T):
            return placed
        if heads_first and by_head[2] == length:
            return _Placed(record, self.grid, by_head[3:], by_head[1])
        of_calls, of_run = self.ends
        options = [of_calls, of_calls[None]] if batch == 1 else []
        if batch < of_calls.size and of_calls.size % batch == 0 and batch > 1:
            options += [of_calls.reshape(batch, -1), of_calls.reshape(batch, -1).T]
        if len(shape) > 2:  # the last slots, as a slice gives them, even where they are padding
            options.append(self.grid[:, -shape[1] :])
        return self._rows_first(record, *options, of_run, of_run[None])

    def _whole_cache(self, record: Record, shape: tuple[int, ...], role: str) -> _Placed | None:
        """A cache that has more rows than the call: those of earlier calls, or spare ones."""
        (batch, length), named = self.grid.shape, role.endswith("_cache")
        if len(shape) < 3 or shape[0] != batch or (role and not named) or shape[-2] == length:
            return None
        one_head = length == 1 and len(shape) == 4 and (named or shape[3] not in self.head_sizes)
        if shape[1] == length and not (one_head and shape[2] == self.keys):
            return None
        if len(shape) == 4 and (shape[2] == self.keys or (named and shape[2] > shape[1] != self.keys)):
            return _Placed(record, self._cache(shape[2]), shape[3:], shape[1])
        return self._rows_first(record, self._cache(shape[1])) if named or shape[1] == self.keys else None

    def _cache(self, size: int) -> Array:
        """`[batch, size]`: where a whole cache, or its window, holds these slots."""
        slots, places = np.full((len(self.grid), size), -1), self.columns - max(self.keys - size, 0)
        slots[np.nonzero(places >= 0)[0], places[places >= 0]] = self.grid[places >= 0]
        return slots

    @staticmethod
    def _rows_first(record: Record, *options: Array) -> _Placed | None:
        for slots in options:
            tail = record.shape[slots.ndim :]
            if record.shape[: slots.ndim] == slots.shape and (tail or "int" in record.type):
                return _Placed(record, slots.reshape(1, -1), tail)
        return None


def _cut(placed: _Placed, layout: Layout, slots: Array, rows: Array) -> Record | None:
    """`rows` gives each of `slots` its row in the sequence, and every other slot -1."""
    record, heads, (lanes, count) = placed.record, placed.heads, placed.slots.shape
    lane = int((rows[placed.slots] >= 0).any(axis=1).argmax())
    indices = np.flatnonzero(rows[placed.slots[lane]] >= 0)
    if not len(indices):
        return None
    in_scope = slots if record.call is None else slots[layout.calls[slots] == record.call]
    own = rows[placed.slots[lane, indices]]
    positions = None if np.array_equal(own, rows[in_scope]) else tuple(own.tolist())
    size = math.prod(placed.tail)
    record = record.part(lane * heads * count * size, (heads, count, size)) if lanes > 1 else record
    if placed.by_key:
        columns = layout.columns[placed.slots[lane]]
        keys = layout.columns[slots] - max(int(columns.max()) + 1 - size, 0)
        keys = keys[(keys >= 0) & (keys < size)]
        shape = (heads, len(indices), len(keys))
        cut = replace(record, shape=shape, load=lambda: record.take(heads, count, indices)[..., keys])
    elif heads == 1 and indices[-1] - indices[0] < len(indices):
        cut = record.part(int(indices[0]) * size, (len(indices), *placed.tail))
    else:
        whole = (len(indices), *[heads] * (heads > 1), *placed.tail)
        cut = replace(
            record, shape=whole, load=lambda: record.take(heads, count, indices).swapaxes(0, 1).reshape(whole)
        )
    return replace(cut, positions=positions)
