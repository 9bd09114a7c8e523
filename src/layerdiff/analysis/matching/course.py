"""The model's values under the pairs that are made so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from layerdiff.analysis.matching.index import Fits, Index, Table, table_of
from layerdiff.analysis.matching.outline import Outline, outline_of
from layerdiff.analysis.matching.views import View
from layerdiff.finding import Basis
from layerdiff.graph.node import Context, Node
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import EXACT

RELATED = 0.2
"""The least evidence that is no accident: a relative error of about 0.8."""
_TOLERANCE, _COARSE_TOLERANCE, WIDEST_TOLERANCE = 0.003, 0.02, 0.05


@dataclass(eq=False)
class Pair:
    """A node with the view that holds its values, or with several that each hold some rows."""

    views: list[View]
    basis: Basis
    exact: bool = False
    """It is the node's replay, to about rounding."""
    error: float | None = None


def ranked(fits: Fits) -> dict[int, float]:
    evidence = fits.evidence[0]
    ranks = np.argsort(-evidence, kind="stable")[: np.count_nonzero(evidence >= RELATED)]
    return dict(zip(fits.views[ranks].tolist(), evidence[ranks].tolist(), strict=True))


class Course:
    """Nodes are computed in order, on the rows before `stop`, and later nodes read the paired values."""

    def __init__(self, model: Model, run: Run, index: Index, stop: int, keep_weights: Callable[[], object]) -> None:
        self.keep_weights = keep_weights
        """To be called before the same layers run again and again."""
        self.graph, self.store, self.run, self.index, self.stop = model.graph, model.store, run, index, stop
        self.nodes = list(model.graph)
        self.pairs: dict[str, Pair] = {}
        self.values: dict[str, Array] = {}
        """`[1, rows, width]`, as later nodes read them."""
        self.cleared: set[str] = set()
        """Nodes that went into an exact pair, so that the engine's values for them are about right."""
        self.last_reader = {source: at for at, node in enumerate(self.nodes) for source in node.inputs}
        self.ends: list[int] = []
        """For each node, the index after the last node of its layer."""
        for _, layer in groupby(self.nodes, lambda node: node.layer):
            count = len(list(layer))
            self.ends += [len(self.ends) + count] * count
        quantised = any(tensor.block > 1 for tensor in model.store.tensors.values())
        self.tolerance = WIDEST_TOLERANCE if quantised else _COARSE_TOLERANCE if index.coarse else _TOLERANCE
        """The relative error up to which a pair is exact. It only steers the pairing: the check has its own limits."""
        self._weak: dict[str, list[View]] = {}
        self._tables: dict[View, Table | None] = {}

    @property
    def floor(self) -> float:
        return self.tolerance / 8

    @cached_property
    def outline(self) -> Outline:
        return outline_of([*self.index.views, *(pair.views[0] for pair in self.pairs.values())], self.graph)

    def has_stream_tensor(self, node: Node) -> bool:
        """Whether the layer of a node has a pair as wide as the residual stream."""
        end = self.ends[self.graph.order[node.name]]
        layer = (each for each in self.nodes[self.ends.index(end) : end] if each.layer is not None)
        return any(each.name in self.pairs and each.width == self.outline.stream.width for each in layer)

    def favour(self, node: Node) -> int:
        """The residual stream changes little within a layer. Its tensor is more likely of the role that the layer
        before was captured at, or else the layer's output. This counts those reasons."""
        before, at = self.graph.sibling(node, node.role, -1), self.graph.order[node.name]
        return bool(before and before.name in self.pairs) + (at + 1 == self.ends[at] or node.layer is None)

    def next_end(self, at: int) -> int:
        """The index after the layer that follows a node's."""
        return self.ends[min(self.ends[at], len(self.nodes) - 1)]

    def compute(self, node: Node, inputs: Sequence[Array]) -> Array:
        """`[lanes, rows, width]`, from inputs with the same leading rows."""
        stop = inputs[0].shape[1] if inputs else self.stop
        rows = self._compared_rows(node, stop) if node is self.nodes[-1] and not node.operation.spanning else None
        if rows is None or not 0 < 2 * len(rows) < stop:
            return node.operation.apply(Context(self.store, self.run, EXACT, np.arange(stop), stop), *inputs)
        # Nothing reads the logits, which are wide. Rows that are never written take no memory.
        some = node.operation.apply(
            Context(self.store, self.run, EXACT, rows, stop), *(each[:, rows] for each in inputs)
        )
        values = np.zeros((len(some), stop, some.shape[-1]), some.dtype)
        values[:, rows] = some
        return values

    def _compared_rows(self, node: Node, stop: int) -> Array:
        views = [*self.index.views, *(self.pairs[node.name].views if node.name in self.pairs else ())]
        layouts = {view.layout for view in views}
        rows = np.unique(np.concatenate([[stop - 1], *(each.placement.rows for each in layouts if each.fits(node))]))
        return rows[rows < stop]

    def leading(self, name: str, stop: int) -> Array:
        """A node's values as if the input ended at `stop`."""
        values, node = self.values[name][:, :stop], self.graph[name]
        return values if node.width else values.reshape(1, stop, node.heads, -1)[..., :stop].reshape(1, stop, -1)

    def is_whole(self, node: Node, stop: int) -> bool:
        """Whether its pair holds all of the rows before `stop`."""
        views = self.pairs[node.name].views if node.name in self.pairs else []
        return sum(int(np.searchsorted(view.rows, stop)) for view in views if view.fills(node)) == stop

    def pinned(self, node: Node, values: Array) -> Array:
        """Computed values `[lanes, rows, width]`, with the paired ones written over them."""
        if node.name not in self.pairs or node.name not in self.last_reader:
            return values
        values = values[: 1 if self.is_whole(node, values.shape[1]) else None].copy()
        for lane in values:
            for view in self.pairs[node.name].views:
                view.overlay(lane)
        return values

    def compare(self, view: View, values: Array) -> Fits | None:
        """One view, free or not, with a node's leading rows."""
        if view not in self._tables:
            self._tables[view] = table_of(view, self.stop)
        table = self._tables[view]
        return table.compare(values, self.floor) if table else None

    def related(self, node: Node, values: Array) -> dict[int, float]:
        """The free views that resemble a node's values, the best first, with their evidence."""
        return ranked(self.index.compare(node, values, self.floor))

    def add(self, name: str, pair: Pair) -> None:
        """A weak pair gives way to any other that needs its tensor."""
        for other, views in list(self._weak.items()):
            if any(set(own.series) & set(view.series) and own.overlaps(view) for own in views for view in pair.views):
                self.remove(other)
        self.pairs[name] = pair
        if pair.basis in ("resemblance", "sequence"):
            self._weak[name] = pair.views
        for view in pair.views:
            self.index.take(view, name in self._weak)

    def remove(self, name: str) -> None:
        for view in self.pairs.pop(name).views:
            self.index.take(view, name in self._weak, -1)
        self._weak.pop(name, None)

    def clear(self, node: Node) -> None:
        """Note that the pair of a node is exact."""
        pair = self.pairs[node.name]
        pair.exact, pair.basis = True, "values" if pair.basis == "resemblance" else pair.basis
        waiting = list(node.inputs)
        while waiting:
            name = waiting.pop()
            if name not in self.cleared:
                self.cleared.add(name)
                waiting += () if self.is_whole(self.graph[name], self.stop) else self.graph[name].inputs
