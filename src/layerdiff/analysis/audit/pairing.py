"""Pairs the tensors of two files by the operations that read them, and undoes what a converter may rightly do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from layerdiff.graph.black_box import BlackBox
from layerdiff.graph.node import Node
from layerdiff.graph.operations import Norm
from layerdiff.graph.rope import Rope, halves_to_adjacent
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Weight

_TURNED = {"q": "q_rope", "q_norm": "q_rope", "k": "k_rope", "k_norm": "k_rope"}


@dataclass(frozen=True)
class Side:
    """A tensor of one file, with its outputs first. It is whole unless only this file fuses it with others."""

    model: Model
    weight: Weight

    @property
    def type(self) -> str:
        return self.model.store.tensors[self.weight.name].type

    @property
    def size(self) -> int:
        return math.prod(self.weight.shape)

    def blocks(self, rows: int | None = None) -> Iterator[Array]:
        store, weight = self.model.store, self.weight
        if len(weight.shape) == 2 and self.size:
            return weight.blocks(store, rows or weight.shape[0])
        values = store.read(weight.name)
        return iter([values[weight.first :][: rows or weight.shape[0]] if weight.shape else values.reshape(1)])

    def whole(self, rows: int | None = None) -> Array:
        """A copy, in float32 even if the file holds integers."""
        return np.concatenate(list(self.blocks(rows)), dtype=np.float32)


@dataclass
class Pair:
    """One of the two is None where only the other file has the tensor."""

    converted: Side | None
    original: Side | None
    is_bias: bool
    nodes: list[str] = field(default_factory=list)
    rows: int | None = None
    """For a table, the number of rows that both have: converters pad the vocabulary, or trim its padding."""
    head_size: int = 0
    """If RoPE turns its rows."""
    order: Array | None = None
    """The original's row for each converted one, where the two pair the dimensions of RoPE differently."""
    offset: float = 0.0
    """What the converter must add to a norm's weight, because only the original's norm adds it."""

    @property
    def name(self) -> str:
        return next(side.weight.name for side in (self.converted, self.original) if side)

    @property
    def types(self) -> list[str]:
        return [side.type for side in (self.converted, self.original) if side]

    @property
    def comparable(self) -> bool:
        if not self.converted or not self.original:
            return False
        return self.rows is not None or self.converted.weight.shape == self.original.weight.shape

    def actual(self) -> Array:
        assert self.converted
        return self.converted.whole(self.rows)

    def expected(self) -> Array:
        """The original's values as the converted file should hold them."""
        assert self.original
        values = self.original.whole(self.rows)
        values += np.float32(self.offset)
        return values if self.order is None else values[self.order]

    def blocks(self) -> Iterator[tuple[Array, Array]]:
        """Matching pieces of `actual` and `expected`."""
        assert self.converted
        assert self.original
        if self.order is not None or self.offset or self.converted.weight.transposed != self.original.weight.transposed:
            return iter([(self.actual(), self.expected())])
        return zip(self.converted.blocks(self.rows), self.original.blocks(self.rows), strict=True)


def pair_tensors(converted: Model, original: Model) -> list[Pair]:
    """In order of use. A tied table, or a fused weight, is one pair with several nodes."""
    pairs: dict[tuple[tuple[str, int] | None, ...], Pair] = {}
    fused = _fused_names(converted), _fused_names(original)
    for node in original.graph:
        if not are_alike(node.name, converted, original):
            continue
        theirs, ours = converted.graph[node.name].operation.weights(), node.operation.weights()
        for use in ours | theirs:
            weights = theirs.get(use), ours.get(use)
            parts = [bool(weight and weight.name in names) for weight, names in zip(weights, fused, strict=True)]
            sides = tuple(
                _side(model, weight, whole=all(parts) or not part)
                for model, weight, part in zip((converted, original), weights, parts, strict=True)
            )
            key = tuple((side.weight.name, side.weight.first) if side else None for side in sides)
            if any(key):
                if key not in pairs:
                    pairs[key] = _pair(Pair(sides[0], sides[1], is_bias=use == "bias"), node)
                pairs[key].nodes.append(node.name)
    return list(pairs.values())


def are_alike(name: str, converted: Model, original: Model) -> bool:
    """Whether both have this node, and either both or neither compute it with the model's own code."""
    graphs = converted.graph, original.graph
    if not all(name in graph for graph in graphs):
        return False
    return len({isinstance(graph[name].operation, BlackBox) for graph in graphs}) == 1


def _fused_names(model: Model) -> set[str]:
    return {weight.name for node in model.graph for weight in node.operation.weights().values() if weight.first}


def _side(model: Model, weight: Weight | None, whole: bool) -> Side | None:
    if weight is None or weight.name not in model.store.tensors:
        return None
    shape = model.store.tensors[weight.name].shape
    shape = shape[::-1] if weight.transposed else shape
    if not whole and shape[1:] == weight.shape[1:] and shape[0] >= weight.first + weight.shape[0]:
        return Side(model, weight)
    return Side(model, Weight(weight.name, shape, weight.transposed))


def _pair(pair: Pair, node: Node) -> Pair:
    if not pair.converted or not pair.original:
        return pair
    found, needed = pair.converted.weight.shape, pair.original.weight.shape
    if node.layer is None and node.role != "final_norm" and found[1:] == needed[1:] and found[:1] > (0,):
        return replace(pair, rows=min(found[0], needed[0]))
    graphs = pair.converted.model.graph, pair.original.model.graph
    norms = [each for graph in graphs if isinstance(each := graph[node.name].operation, Norm)]
    if len(norms) == 2 and not pair.is_bias:
        pair = replace(pair, offset=norms[1].offset - norms[0].offset)
    siblings = [graph.sibling(node, _TURNED.get(node.role, "")) for graph in graphs]
    theirs, ours = (sibling and sibling.operation for sibling in siblings)
    if not isinstance(theirs, Rope) or not isinstance(ours, Rope):
        return pair
    order = None
    if theirs.pairing != ours.pairing:
        order = halves_to_adjacent(needed[0], ours.head_size, ours.rotated)
        order = order if theirs.pairing == "adjacent" else np.argsort(order)
    return replace(pair, head_size=ours.head_size, order=order)


def are_related(pairs: list[Pair]) -> bool:
    """Whether most tensors are of the same size in both files, as they are in any conversion."""
    sizes = [{side.size for side in (pair.converted, pair.original) if side} for pair in pairs]
    return 2 * sum(len(each) == 1 for each in sizes) > len(sizes)
