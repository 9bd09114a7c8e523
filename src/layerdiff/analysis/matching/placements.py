"""Which tokens the entries along one axis of a series may belong to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Record


@dataclass(frozen=True, eq=False)
class Placement:
    starts: tuple[int, ...]
    """For each record, the first entry that is a token's."""
    spans: tuple[Array, ...]
    """For each record, the rows of those entries."""
    oddness: int = 0
    """0 for what most engines write."""

    @cached_property
    def rows(self) -> Array:
        return np.concatenate(self.spans)


def placements(records: Sequence[Record], sizes: Sequence[int], run: Run, anywhere: bool) -> list[Placement]:
    """For an axis with these `sizes`. With `anywhere`, a lone record may be of any call."""
    distinct: dict[tuple[tuple[int, ...], bytes], Placement] = {}
    for each in _placements(records, sizes, run, anywhere):
        if each.rows[0] >= 0 and each.rows[-1] < len(run) and (np.diff(each.rows) > 0).all():
            distinct.setdefault((each.starts, each.rows.tobytes()), each)
    return list(distinct.values())


def _placements(records: Sequence[Record], sizes: Sequence[int], run: Run, anywhere: bool) -> Iterator[Placement]:
    zeros = (0,) * len(records)
    if all(record.positions is not None for record in records):
        spans = tuple(np.array(record.positions) for record in records)
        if list(map(len, spans)) == list(sizes):
            yield Placement(zeros, spans)
        return
    calls = [turn if record.call is None else record.call for turn, record in enumerate(records)]
    if len(records) == 1 and records[0].call is None:
        yield from _of_whole_run(sizes[0], run, anywhere)
        return
    told = records[0].call is not None
    if min(calls) >= 0 and max(calls) < len(run.call_rows):
        yield from _of_calls(sizes, [run.call_rows[call] for call in calls], told or len(calls) == len(run.call_rows))
    if not told and sum(sizes) <= len(run):
        spans = tuple(np.split(run.positions[: sum(sizes)], np.cumsum(sizes)[:-1]))
        yield Placement(zeros, spans, sum(sizes) < len(run))


def _of_whole_run(size: int, run: Run, anywhere: bool) -> Iterator[Placement]:
    options = [(run.positions, 0), (run.last_rows, 0), (run.positions[-1:], 0), (run.call_rows[0], 1)]
    if anywhere:
        options += [(rows, 1) for rows in run.call_rows]
        options += [(rows[-1:], 1) for rows in run.call_rows]
    yield from (Placement((0,), (rows,), oddness) for rows, oddness in options if len(rows) == size)
    yield Placement((0,), (run.positions[:size],), 1)  # the first tokens, or all and then padding


def _of_calls(sizes: Sequence[int], spans: Sequence[Array], every_call: bool) -> Iterator[Placement]:
    pairs, zeros, odd = list(zip(sizes, spans, strict=True)), (0,) * len(sizes), int(not every_call)
    if all(size in (1, len(span)) for size, span in pairs):
        yield Placement(zeros, tuple(span[-size:] for size, span in pairs), odd)
        yield Placement(zeros, tuple(span[:size] for size, span in pairs), odd + 1)
    elif all(size >= len(span) for size, span in pairs):
        # A cache has a slot for each position, or else ends with the newest.
        starts = tuple(min(int(span[0]), size - len(span)) for size, span in pairs)
        grows = all(size == span[-1] + 1 for size, span in pairs)
        yield Placement(starts, tuple(spans), odd + (not grows))
        yield Placement(zeros, tuple(spans), odd + 1)
