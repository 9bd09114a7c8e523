"""The ways to read a series as `[tokens, columns]`: axes in any order, padding, and parts of fused tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations

import numpy as np

from layerdiff.analysis.matching.placements import Placement, placements
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Record

Shape = tuple[int, ...]

_MOST_AXES = 4
_MOST_FUSED = 4
_FEWEST_COLUMNS = 4
_LONGEST_CUT = 256  # beyond this, a row as wide as some node is that node's and no cut one
_PADDING = 1024
_LARGE, _MOST_SEEKS = 1 << 23, 256  # values; pieces of the file for each row


@dataclass(frozen=True, eq=False)
class Layout:
    shapes: tuple[Shape, ...]
    """What each record is reshaped to."""
    axes: tuple[int, ...]
    """The order in which they are read, tokens first."""
    placement: Placement
    width: int
    """0 where a row is `[heads, keys]`."""
    columns: Array | None = None
    """Those that are read, unless all are."""
    fused: bool = False
    may_be_cut: bool = False

    @property
    def heads(self) -> int:
        return self.shapes[0][self.axes[1]]

    @property
    def total(self) -> int:
        """The number of values for each token."""
        return math.prod(self.shapes[0][axis] for axis in self.axes[1:])

    @property
    def oddness(self) -> int:
        return self.placement.oddness + (self.columns is not None)

    @property
    def has_spare_rows(self) -> bool:
        return self.shapes[0][self.axes[0]] > len(self.placement.spans[0])

    def fits(self, node: Node) -> bool:
        if not node.width or not self.width:
            return node.width == self.width and node.heads == self.heads
        return self.width == node.width or (self.may_be_cut and self.width < node.width)

    def read(self, turn: int, values: Array, chosen: Array | slice) -> Array:
        """Some of the rows in the `values` of one record: `[rows, width]` or `[rows, heads, keys]`."""
        start = self.placement.starts[turn]
        rows = values.reshape(self.shapes[turn]).transpose(self.axes)[start : start + len(self.placement.spans[turn])]
        return self._arranged(rows[chosen])

    def seek(self, turn: int, record: Record, chosen: Array) -> Array:
        """As `read`, from a record that is too large to load."""
        shape, axis = self.shapes[turn], self.axes[0]
        values = record.take(math.prod(shape[:axis]), shape[axis], chosen + self.placement.starts[turn])
        return self._arranged(values.reshape(*shape[:axis], len(chosen), *shape[axis + 1 :]).transpose(self.axes))

    def can_seek(self, turn: int, record: Record) -> bool:
        shape = self.shapes[turn]
        return record.in_file and record.size > _LARGE and math.prod(shape[: self.axes[0]]) <= _MOST_SEEKS

    def _arranged(self, rows: Array) -> Array:
        rows = rows.reshape(len(rows), -1) if self.width else rows
        return rows if self.columns is None else rows[:, self.columns]

    def describe(self) -> str:
        """What is unusual about it."""
        shape, words = self.shapes[0], []
        rest = ("heads", "keys") if not self.width else ("heads", "columns")[3 - len(shape) :]
        if self._reorders(0):
            names = dict(zip(self.axes, ("tokens", *(rest if len(shape) <= 3 else ["columns"] * 4)), strict=False))
            words.append(f"axes [{', '.join(names[axis] for axis, size in enumerate(shape) if size > 1)}]")
        if self.fused and self.columns is not None:
            apart = ", interleaved" if np.diff(self.columns).max() > 1 else ""
            words.append(f"{self.width} of {self.total} columns from {self.columns[0]}{apart}")
        elif self.columns is not None:
            words.append(f"padded to {self.total} columns")
        if self.has_spare_rows:
            words.append(f"padded to {shape[self.axes[0]]} rows")
        return "; ".join(words)

    def moves_values(self, turn: int) -> bool:
        """Whether the record differs from the usual form by more than its shape."""
        whole = self.shapes[turn][self.axes[0]] == len(self.placement.spans[turn])
        return not whole or self._reorders(turn) or self.columns is not None

    def _reorders(self, turn: int) -> bool:
        usual = self.axes if self.width else (*self.axes[1::-1], self.axes[2])
        axes = [axis for axis in usual if self.shapes[turn][axis] > 1]
        return axes != sorted(axes)


class Layouts:
    """Lists the layouts that fit some node of a graph. Layers repeat their shapes, so each is worked out once."""

    def __init__(self, graph: Graph, run: Run) -> None:
        self._run = run
        self._forms = {(node.width, node.heads) for node in graph}
        self._widths = {node.width for node in graph} - {0}
        self._fusions = _fusions(graph)
        self._known: dict[object, list[Layout]] = {}

    def of(self, records: Sequence[Record], anywhere: bool = False) -> list[Layout]:
        key = anywhere, *((record.shape, record.call, record.positions) for record in records)
        if key not in self._known:
            found = sorted(self._list(records, anywhere), key=lambda each: each.oddness)
            usual = any(not each.oddness and each.width in self._widths for each in found)
            # A shape that is some node's just as it stands is not also padded along two axes.
            self._known[key] = [each for each in found if not usual or each.columns is None or each.oddness == 1]
        return self._known[key]

    def _list(self, records: Sequence[Record], anywhere: bool) -> Iterator[Layout]:
        for shapes, axes in self._arrangements(records):
            rests = [tuple(shape[axis] for axis in axes[1:]) for shape in shapes]
            options = placements(records, [shape[axes[0]] for shape in shapes], self._run, anywhere)
            for placement in options:
                if len(set(rests)) == 1:
                    yield from self._of_rows(Layout(shapes, axes, placement, math.prod(rests[0])), rests[0])
                if len(axes) == 3 and len({rest[0] for rest in rests}) == 1 and (0, rests[0][0]) in self._forms:
                    # Only a sliding cache holds fewer keys than there were tokens.
                    enough = all(rest[1] > span[-1] for rest, span in zip(rests, placement.spans, strict=True))
                    if len(records) == len(placement.rows) == 1 and records[0].call is None:
                        enough = rests[0][1] == len(self._run)  # or any matrix could be one token's scores
                    if enough or (len(records) > 1 and rests[0][1] >= len(placement.spans[0]) > 1):
                        yield Layout(shapes, axes, placement, 0)

    def _arrangements(self, records: Sequence[Record]) -> Iterator[tuple[tuple[Shape, ...], tuple[int, ...]]]:
        """Shapes without their batch axis, each with an order of its axes."""
        rank = max(len(record.shape) for record in records)
        sizes = np.array([(1,) * (rank - len(record.shape)) + record.shape for record in records])
        shapes = tuple(tuple(each) for each in sizes[:, (sizes > 1).any(axis=0)].tolist())
        rank = len(shapes[0])
        if not 0 < rank <= _MOST_AXES or not sizes.all():
            return
        if rank > 1:
            yield from ((shapes, axes) for axes in permutations(range(rank)))
        single = tuple((1, *shape) for shape in shapes)
        yield from ((single, (0, *axes)) for axes in permutations(range(1, rank + 1)))
        if rank <= 2:  # flat, or with tokens and heads in one axis
            totals = [math.prod(shape) for shape in shapes]
            for width in sorted(self._widths | self._fusions.keys()):
                if not any(total % width for total in totals) and max(totals) > width and width not in shapes[0][1:]:
                    counts = [total // width for total in totals]
                    plausible = (
                        sum(counts) in (len(self._run), len(self._run.call_lengths)) or records[0].call is not None
                    )
                    if plausible and (rank == 1 or counts[0] == 1 or counts[0] not in shapes[0]):
                        yield tuple((count, width) for count in counts), (0, 1)

    def _of_rows(self, whole: Layout, rest: Shape) -> Iterator[Layout]:
        total, flat = whole.width, len(rest) == 1
        printed = all(len(span) == 1 for span in whole.placement.spans)
        cut = flat and (printed or not whole.oddness) and total >= _FEWEST_COLUMNS
        cut = cut and (total <= _LONGEST_CUT or total not in self._widths) and total < max(self._widths)
        if total in self._widths or cut:
            yield replace(whole, may_be_cut=cut)
        yield from (replace(whole, width=len(part), columns=part, fused=True) for part in self._fusions.get(total, ()))
        for width in sorted(self._widths):
            if flat and width < total <= width + min(max(width, 64), _PADDING):
                yield replace(whole, width=width, columns=np.arange(width))
        for width, heads in sorted(self._forms):
            if len(rest) == 2 and heads == rest[0] and width < total <= 2 * width:
                yield replace(whole, width=width, columns=np.arange(total).reshape(rest)[:, : width // heads].ravel())


def siblings(graph: Graph) -> list[list[Node]]:
    """Nodes with weights that read the same inputs, as Q, K and V do. One product can give them all."""
    groups = defaultdict(list)
    for node in graph:
        if node.width and node.operation.weights():
            groups[node.inputs].append(node)
    return [group for group in groups.values() if 1 < len(group) <= _MOST_FUSED]


def _fusions(graph: Graph) -> dict[int, list[Array]]:
    """For the width of each fused tensor, the columns that may be one node's."""
    found: dict[int, dict[bytes, Array]] = defaultdict(dict)
    for forms in dict.fromkeys(tuple((node.width, node.heads) for node in group) for group in siblings(graph)):
        for members in (each for count in range(2, len(forms) + 1) for each in combinations(forms, count)):
            widths = [width for width, _ in members]
            # The parts lie end to end in any order, or take turns by head, or by column.
            by_head = math.gcd(*(heads for _, heads in members), *widths)
            orders = [(1, order) for order in permutations(widths)]
            orders += [(by_head, tuple(widths))] * all(heads for _, heads in members)
            orders += [(widths[0], tuple(widths))] * (len(set(widths)) == 1)
            for groups, order in orders:
                table = np.arange(sum(widths)).reshape(groups, -1)
                for part in np.split(table, np.cumsum(order)[:-1] // groups, axis=1):
                    found[sum(widths)][part.tobytes()] = part.ravel()
    return {total: list(parts.values()) for total, parts in found.items()}
