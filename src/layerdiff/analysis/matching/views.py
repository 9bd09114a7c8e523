"""A series read in one layout: what may be the values of a node."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from layerdiff.analysis.matching.layouts import Layout, Layouts
from layerdiff.analysis.matching.series import Series, Stray, groupings
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.rope import Rope, halves_to_adjacent
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Record

_MOST_PLACINGS = 20_000  # lone records times calls

Load = Callable[[Stray], Array]


@dataclass(frozen=True, eq=False)
class View:
    series: Series
    layout: Layout
    order: Array | None = None
    """The node's column in each of its own, where Q and K are laid out for the other RoPE pairing."""

    @property
    def rows(self) -> Array:
        return self.layout.placement.rows

    @property
    def place(self) -> int:
        return self.series[0].place

    def fills(self, node: Node) -> bool:
        return self.layout.width == node.width

    def read(self, rows: Array, keys: int, load: Load = lambda stray: stray.record.load()) -> Array:
        """Some of its rows, `[rows, columns]`. Scores and probabilities get `keys` keys, NaN where they have none."""
        parts = []
        for turn, span in enumerate(self.layout.placement.spans):
            first, stop = np.searchsorted(rows, (span[0], span[-1] + 1))
            if first == stop:
                continue
            stray, chosen = self.series[turn], np.searchsorted(span, rows[first:stop])
            if self.layout.can_seek(turn, stray.record):
                values = self.layout.seek(turn, stray.record, chosen)
            else:
                values = self.layout.read(turn, load(stray), slice(None) if len(chosen) == len(span) else chosen)
            if not self.layout.width:
                skipped = min(max(int(span[-1]) + 1 - values.shape[-1], 0), keys)
                whole = np.full((*values.shape[:2], keys), np.nan, np.float32)
                whole[..., skipped : skipped + values.shape[-1]] = values[..., : keys - skipped]
                values = whole.reshape(len(whole), -1)
            parts.append(values)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def overlay(self, values: Array) -> None:
        """Write what it holds over a node's leading rows `[rows, width]`."""
        rows = self.rows[self.rows < len(values)]
        if len(rows):
            own = self.read(rows, len(values))
            place = np.s_[rows, : own.shape[1]] if self.order is None else np.ix_(rows, self.order[: own.shape[1]])
            values[place] = own if np.isfinite(own.sum()) else np.where(np.isfinite(own), own, values[place])

    def error(self, expected: Array) -> float:
        """Against a node's leading rows `[rows, width]`: the mean of each row's relative error, counted up to 1."""
        rows = self.rows[self.rows < len(expected)]
        own, keys = self.read(rows, len(expected)), len(expected)
        expected = (expected[rows] if self.order is None else expected[rows][:, self.order])[:, : own.shape[1]]
        if not self.layout.width:  # engines leave anything where the mask applies
            known = np.tile(np.arange(keys) <= rows[:, None], self.layout.heads) & (own > -5000)
            own, expected = np.where(known, own, 0), np.where(known, expected, 0)
        difference = own - expected
        errors = np.sqrt(np.vecdot(difference, difference) / (np.vecdot(expected, expected) + np.float32(1e-37)))
        return float(np.fmin(errors, 1).mean())

    def overlaps(self, other: "View") -> bool:
        """Whether two views of one record cannot both be right. Only the parts of a fused tensor can."""
        mine, theirs = self.layout, other.layout
        if not (mine.fused and theirs.fused and self.series == other.series and mine.placement is theirs.placement):
            return True
        assert mine.columns is not None and theirs.columns is not None
        return mine.axes != theirs.axes or bool(np.isin(mine.columns, theirs.columns).any())

    def records(self) -> list[Record]:
        """Its records in the usual form, each with its positions."""
        return [self._record(turn, stray.record) for turn, stray in enumerate(self.series)]

    def _record(self, turn: int, record: Record) -> Record:
        layout, span = self.layout, self.layout.placement.spans[turn]

        def load() -> Array:
            values = layout.read(turn, record.load(), slice(None))
            return np.ascontiguousarray(values if layout.width else values.swapaxes(0, 1))

        keys = layout.shapes[turn][layout.axes[-1]]
        shape = (len(span), layout.width) if layout.width else (layout.heads, len(span), keys)
        if layout.moves_values(turn):
            return replace(record, shape=shape, positions=tuple(span.tolist()), load=load)
        plain = record.load if record.in_file else partial(_reshaped, record, shape)
        return replace(record, shape=shape, positions=tuple(span.tolist()), load=plain)


def _reshaped(record: Record, shape: tuple[int, ...]) -> Array:
    return record.load().reshape(shape)


def list_views(strays: Sequence[Stray], layouts: Layouts, run: Run) -> list[View]:
    """Every reading of the strays that some node could hold."""
    found: dict[Series, list[Layout]] = {}
    grouped, settled = set[Stray](), set[Stray]()
    few = len(strays) * len(run.call_lengths) <= _MOST_PLACINGS
    for way in groupings(strays, run):
        members = [stray for series in way for stray in series]
        if not settled.isdisjoint(members):
            continue
        anywhere = few and len(members) == 1 and members[0] not in grouped
        options = {series: layouts.of([stray.record for stray in series], anywhere) for series in way}
        if len(members) == 1:
            found[way[0]] = [each for each in options[way[0]] if not (each.placement.oddness and members[0] in grouped)]
        elif _is_plausible(options, layouts):
            found |= options
            grouped.update(members)
            settled.update(stray for series, each in options.items() if _is_certain(series, each) for stray in series)
    return [View(series, layout) for series, options in found.items() for layout in options]


def _is_plausible(options: dict[Series, list[Layout]], layouts: Layouts) -> bool:
    """Records of different names belong together only if all that could be a node's fall into series."""
    if all(len({stray.record.name for stray in series}) == 1 for series in options):
        return any(options.values())
    usual = [any(not layout.placement.oddness for layout in each) for each in options.values()]
    torn = (series for series, each in options.items() if not each and len({s.record.shape[-1:] for s in series}) > 1)
    return 2 * sum(usual) >= len(usual) and not any(all(layouts.of([s.record]) for s in series) for series in torn)


def _is_certain(series: Series, options: list[Layout]) -> bool:
    """One name for each call or token is no accident, and nor are shapes that follow the lengths of the calls."""
    usual = [layout.placement for layout in options if not layout.placement.oddness]
    one_name = len({stray.record.name for stray in series}) == 1
    return bool(usual) and (one_name or len(set(map(len, usual[0].spans))) > 1)


def other_orders(graph: Graph) -> Iterator[tuple[str, Array]]:
    """The nodes whose columns an engine may keep in the order for the other RoPE pairing, with that order."""
    orders: dict[tuple[int, int, str], Array] = {}
    turned: dict[str, Array] = {}
    for node in graph:
        if isinstance(rope := node.operation, Rope):
            order = halves_to_adjacent(node.width, rope.head_size)
            order = order if rope.pairing == "halves" else np.argsort(order)
            turned[node.name] = order = orders.setdefault((node.width, rope.head_size, rope.pairing), order)
            while node.heads:
                yield node.name, order
                node = graph[node.inputs[0]]
        elif node.operation.copies and node.inputs[0] in turned:
            yield node.name, turned[node.inputs[0]]
