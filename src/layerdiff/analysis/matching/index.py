"""Finds the views that are like some values, from a small sample of each.

Evidence is the mean, over the sampled rows, of minus the logarithm of the relative error. It is 0 for unrelated values,
and a row that a fault spares counts for much. Half of it ignores each row's scale.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby

import numpy as np

from layerdiff.analysis.matching.series import Stray
from layerdiff.analysis.matching.views import View, other_orders
from layerdiff.graph.node import Graph, Node
from layerdiff.numerics.formats import BFLOAT16, Array

EARLY_ROWS = 4
_SPREAD_ROWS = 4
_COLUMNS = 48
_LARGE, _SHORTLISTED, _SCREENED_ROWS = 96, 32, 2
_FOR_DIRECTION = 0.4  # an error of 1 or more hides what the cosine still shows
_BY_CHANCE = 0.7  # the evidence of the luckiest unrelated view, times the root of the sample's size
_BY_CHANCE_OF_FEW = 9.0  # among a few printed values it goes as the logarithm of the tries, over the size
_SAMPLED_HEADS, _RECENT_KEYS = 8, 6


@dataclass(frozen=True)
class Fits:
    views: Array
    """Indices into the index's views."""
    evidence: Array
    """`[lanes, views]`"""
    early: Array
    """`[lanes, views]`, the relative error of the first rows."""


@dataclass(frozen=True)
class Table:
    """Samples of views that have the same rows and columns."""

    example: View
    members: Array
    rows: Array
    samples: Array
    """`[rows, columns, views]`, with 0 for what is not finite."""
    void: Array

    @cached_property
    def squares(self) -> Array:
        return self.samples * self.samples

    @cached_property
    def _directions(self) -> Array:
        return _direction(self.samples[:_SCREENED_ROWS].transpose(2, 0, 1))

    def shortlist(self, values: Array, taken: Array) -> "Table":
        """Of a large table, the views that start most like `values`. That keeps a deep model's cost near linear."""
        rows = min(len(self.rows), _SCREENED_ROWS)
        if len(self.members) <= _LARGE or len(values) > 1 or self.rows[rows - 1] >= values.shape[1]:
            return self
        likeness = self._directions @ _direction(self._sample(values, rows).swapaxes(0, 1))[0]
        kept = np.sort(np.argpartition(np.where(taken, 2, -likeness), _SHORTLISTED)[:_SHORTLISTED])
        return replace(self, members=self.members[kept], samples=self.samples[..., kept], void=self.void[kept])

    def _sample(self, values: Array, count: int) -> Array:
        """`[count, lanes, columns]`"""
        columns = _sampled_columns(self.example, self.rows[:count], values.shape[1])
        columns = columns if self.example.order is None else self.example.order[columns]
        return _finite(values[:, self.rows[:count, None], columns].swapaxes(0, 1))

    def compare(self, values: Array, floor: float) -> Fits | None:
        """With a node's leading rows `[lanes, rows, width]`. Errors below `floor` are all alike."""
        count = int(np.searchsorted(self.rows, values.shape[1]))
        if not count:
            return None
        expected = self._sample(values, count)
        # One huge channel would make all of the residual stream look alike.
        sizes = np.abs(expected)
        ranked = np.sort(sizes)
        usual = np.maximum(ranked[..., [sizes.shape[-1] * 3 // 4]], 1e-4 * ranked[..., -1:]) + 1e-40
        weights = np.maximum(sizes, usual) ** -2
        weighted = weights * expected
        theirs = np.vecdot(weighted, expected)[..., None] + 1e-30
        shared, own = weighted @ self.samples[:count], weights @ self.squares[:count]
        plain = np.where(theirs > 1e-20, (own - 2 * shared) / theirs + 1, 1).clip(floor**2, 1)
        cosine = shared / np.sqrt(own * theirs + 1e-30)
        turned = (1 - cosine.clip(0) ** 2).clip(floor**2, 1)
        evidence = (_FOR_DIRECTION * cosine - np.log(plain * turned) / 4).mean(axis=0)
        size = count * expected.shape[-1]
        evidence -= max(_BY_CHANCE / np.sqrt(size), _BY_CHANCE_OF_FEW * (1 / size - 1 / _COLUMNS))
        return Fits(self.members, evidence, np.sqrt(plain[:EARLY_ROWS].mean(axis=0)))


class Index:
    """Views, and which of them are still free."""

    def __init__(self, views: Sequence[View], graph: Graph, stop: int) -> None:
        """Only rows before `stop` are looked at."""
        self.views = [view for view in views if view.rows[0] < stop]
        self._orders = dict(other_orders(graph))
        self._tables = list(_tables(self.views, stop))
        self._add_other_orders(graph)
        self._for_form: dict[object, list[Table]] = {}
        self.of_stray: dict[Stray, list[int]] = defaultdict(list)
        for number, view in enumerate(self.views):
            for stray in view.series:
                self.of_stray[stray].append(number)
        self._takers = np.zeros(len(self.views), int)
        self._weak_takers = np.zeros(len(self.views), int)

    @property
    def free(self) -> Array:
        free: Array = self._takers + self._weak_takers == 0
        return free

    def is_plainest(self, number: int) -> bool:
        """Whether no other view of its records takes their rows in a more usual way, or with more records."""
        return _plainness(self.views[number]) >= self._plainest[self.views[number].series[0]]

    @cached_property
    def _plainest(self) -> dict[Stray, tuple[int, int]]:
        plainness = list(map(_plainness, self.views))
        return {stray: max(plainness[number] for number in numbers) for stray, numbers in self.of_stray.items()}

    @cached_property
    def void(self) -> set[int]:
        """The views whose samples are all NaN or infinite."""
        return {int(number) for table in self._tables for number in table.members[table.void]}

    @cached_property
    def coarse(self) -> bool:
        """Whether the engine seems to work in bfloat16."""
        samples = [each.astype(np.float32) for table in self._tables for each in table.samples[-1].T[:32].copy()]
        return 4 * sum(BFLOAT16.holds(each) for each in samples) > len(samples)

    def rivals(self, view: View) -> list[int]:
        """The views that cannot be right if this one is, itself among them."""
        sharing = {number for stray in view.series for number in self.of_stray.get(stray, ())}
        return [number for number in sharing if view.overlaps(self.views[number])]

    def take(self, view: View, weakly: bool, times: int = 1) -> None:
        """What is taken `weakly` can still be compared, so that a better claim is seen."""
        (self._weak_takers if weakly else self._takers)[self.rivals(view)] += times

    def candidates(self, node: Node) -> list[int]:
        """The free views that fit a node."""
        free = self.free
        members = [table.members[free[table.members]] for table in self._fitting(node)]
        return np.concatenate(members).tolist() if members else []

    def compare(self, node: Node, values: Array, floor: float) -> Fits:
        """The views that fit a node and are not firmly taken, with its leading rows `[lanes, rows, width]`."""
        fitting = ((table, self._takers[table.members] > 0) for table in self._fitting(node))
        tables = (table.shortlist(values, taken) for table, taken in fitting if not taken.all())
        found = [fits for table in tables if (fits := table.compare(values, floor))]
        if not found:
            return Fits(np.zeros(0, int), np.zeros((len(values), 0)), np.zeros((len(values), 0)))
        views = np.concatenate([each.views for each in found])
        free = self._takers[views] == 0
        evidence, early = (np.hstack(each) for each in zip(*((f.evidence, f.early) for f in found), strict=True))
        return Fits(views[free], evidence[:, free], early[:, free])

    def _fitting(self, node: Node) -> list[Table]:
        order = self._orders.get(node.name)
        key = node.width, node.heads, id(order)
        if key not in self._for_form:
            self._for_form[key] = [
                table
                for table in self._tables
                if table.example.layout.fits(node) and (table.example.order is None or table.example.order is order)
            ]
        return self._for_form[key]

    def _add_other_orders(self, graph: Graph) -> None:
        plain = list(self._tables)
        for name, order in {id(order): (name, order) for name, order in self._orders.items()}.values():
            for table in plain:
                if table.example.layout.fits(graph[name]):
                    members = len(self.views) + np.arange(len(table.members))
                    self.views += [replace(self.views[number], order=order) for number in table.members]
                    self._tables.append(replace(table, example=self.views[-1], members=members))


def _plainness(view: View) -> tuple[int, int]:
    return -view.layout.placement.oddness, len(view.series)


def table_of(view: View, stop: int) -> Table | None:
    return next(_tables([view], stop)) if view.rows[0] < stop else None


def _tables(views: Sequence[View], stop: int) -> Iterator[Table]:
    groups: dict[object, list[tuple[int, Array]]] = defaultdict(list)
    rows_of = cache(lambda layout: _sampled_rows(layout.placement.rows, stop, skip_first=not layout.width))
    for _, same in groupby(enumerate(views), lambda each: each[1].series):
        load = cache(lambda stray: stray.record.load())
        for number, view in same:
            layout, rows = view.layout, rows_of(view.layout)
            sample = np.take_along_axis(view.read(rows, stop, load), _sampled_columns(view, rows, stop), axis=1)
            key = layout.width or -layout.heads, layout.may_be_cut, rows.tobytes()
            groups[key].append((number, sample))
    for group in groups.values():
        members, samples = zip(*group, strict=True)
        example = views[members[0]]
        stacked = np.stack(samples, axis=-1)
        void = ~np.isfinite(stacked).any(axis=(0, 1))
        yield Table(example, np.array(members), rows_of(example.layout), _finite(stacked), void)


def _sampled_rows(rows: Array, stop: int, skip_first: bool) -> Array:
    """The first rows, and some more. The first token's only probability is 1 in every layer, and tells nothing."""
    rows = rows[rows < stop]
    rows = rows[1:] if skip_first and len(rows) > 1 and not rows[0] else rows
    return np.union1d(rows[:EARLY_ROWS], rows[(len(rows) - 1) * np.arange(1, _SPREAD_ROWS + 1) // _SPREAD_ROWS])


def _sampled_columns(view: View, rows: Array, keys: int) -> Array:
    """`[rows or 1, columns]`. Of scores and probabilities the most recent keys, which no mask hides."""
    if view.layout.width:
        return _spread(view.layout.width, _COLUMNS)[None]
    recent = (rows[:, None] - np.arange(_RECENT_KEYS)) % (rows[:, None] + 1)
    columns: Array = _spread(view.layout.heads, _SAMPLED_HEADS)[:, None] * keys + recent[:, None]
    return columns.reshape(len(rows), -1)


@cache
def _spread(size: int, count: int) -> Array:
    """Irregular, since even steps could meet the same place in every head."""
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


def _direction(samples: Array) -> Array:
    """Unit vectors `[count, rows * columns]` for `[count, rows, columns]`, with huge values held down."""
    flat = (np.sign(samples) * np.sqrt(np.abs(samples))).astype(np.float32)
    flat /= np.linalg.norm(flat, axis=-1, keepdims=True) * np.float32(np.sqrt(samples.shape[1])) + np.float32(1e-30)
    return np.ascontiguousarray(flat.reshape(len(flat), -1))


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0).astype(np.float64)
