"""Matches runs of a graph's nodes to fused steps. It knows operations, not architectures, and no device."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import TypeVar

from layerdiff.engine.steps import Attend, Heads, LookUp, Normalise, Plain, Project, Route, Step
from layerdiff.graph.attention import Cache, Mix, Scores, Softmax, grouped
from layerdiff.graph.experts import Experts
from layerdiff.graph.node import Graph, Node, Operation
from layerdiff.graph.operations import Activation, Add, Embed, Linear, Norm
from layerdiff.graph.rope import Rope
from layerdiff.models.model import Model
from layerdiff.weights.store import Store

OperationT = TypeVar("OperationT", bound=Operation)

_IN_ROPE_TABLES = ("base", "divisors", "scaling", "magnitude", "long_divisors", "short_length")
# The parameters that the steps carry out. An operation with any other one set, or of a subclass, is left plain.
_UNDERSTOOD: Mapping[type[Operation], Collection[str]] = {
    Activation: {"function"},
    Add: (),
    Cache: (),
    Embed: {"table", "position_table", "scale"},
    Experts: {"experts"},
    Linear: {"weight", "bias", "cap"},
    Mix: {"head_size", "head_map"},
    Norm: {"weight", "epsilon", "bias", "centred", "offset"},
    Rope: {"head_size", "pairing", "rotated", *_IN_ROPE_TABLES},
    Scores: {"head_size", "head_map", "scale", "cap"},
    Softmax: {"heads", "window"},
}

Match = tuple[Step, int]
"""A step, and the number of consecutive nodes that it stands for."""


@dataclass(frozen=True)
class Abilities:
    """What a backend has kernels for."""

    weight_types: Collection[str]
    activations: Collection[str]
    experts: bool
    embedding: bool = False


def lower(model: Model, abilities: Abilities) -> list[Step]:
    """Steps that compute the model's graph, in order."""
    return list(_Lowering(model.graph, model.store, abilities).steps())


def _exactly(found: Node | Operation | None, kind: type[OperationT]) -> OperationT | None:
    operation = found.operation if isinstance(found, Node) else found
    if type(operation) is not kind:
        return None
    others = (each for each in fields(kind) if each.name not in _UNDERSTOOD[kind])
    return operation if all(getattr(operation, each.name) == each.default for each in others) else None


class _Lowering:
    def __init__(self, graph: Graph, store: Store, abilities: Abilities) -> None:
        self.graph, self.store, self.abilities = graph, store, abilities
        self.nodes = list(graph)
        self.readers: dict[str, set[str]] = defaultdict(set)
        for node in graph:
            for source in node.inputs:
                self.readers[source].add(node.name)

    def steps(self) -> Iterator[Step]:
        start = 0
        while start < len(self.nodes):
            step, count = next(match for match in self._matches(start) if self._is_closed(start, *match))
            yield step
            start += count

    def _matches(self, start: int) -> Iterator[Match]:
        """The longest first."""
        yield from self._attention(start)
        yield from self._projections(start)
        yield from self._norms(start)
        yield from self._experts(start)
        node = self.nodes[start]
        if self.abilities.embedding and (embed := _exactly(node, Embed)):
            yield LookUp((), (node.name,), embed.table, embed.position_table, embed.scale), 1
        yield Plain(node.inputs, (node.name,), node), 1

    def _is_closed(self, start: int, step: Step, count: int) -> bool:
        """Whether it reads only earlier values, and no later node reads a value that it keeps to itself."""
        inside = {node.name for node in self.nodes[start : start + count]}
        return inside.isdisjoint(step.inputs) and all(
            self.readers[name] <= inside for name in inside - set(step.outputs)
        )

    def _at(self, index: int) -> Node | None:
        return self.nodes[index] if index < len(self.nodes) else None

    def _linear(self, operation: Operation) -> Linear | None:
        linear = _exactly(operation, Linear)
        return linear if linear and self.store.tensors[linear.weight.name].type in self.abilities.weight_types else None

    def _activation(self, operation: Operation) -> str | None:
        activation = _exactly(operation, Activation)
        return activation.function if activation and activation.function in self.abilities.activations else None

    def _row_norm(self, node: Node) -> Norm | None:
        norm = _exactly(node, Norm)
        return norm if norm and norm.weight.shape[0] == node.width else None

    def _stream(self, index: int) -> str | None:
        """The residual stream, if the node after `index` adds the one at `index` to it."""
        add = self._at(index + 1)
        return add.inputs[0] if add and _exactly(add, Add) and add.inputs[1:] == (self.nodes[index].name,) else None

    def _norms(self, start: int) -> Iterator[Match]:
        node = self.nodes[start]
        if norm := self._row_norm(node):
            if stream := self._stream(start):
                yield Normalise((*node.inputs, stream), (self.nodes[start + 1].name,), norm), 2
            yield Normalise(node.inputs, (node.name,), norm), 1

    def _projections(self, start: int) -> Iterator[Match]:
        first = self.nodes[start]
        norm = self._row_norm(first)
        source, stop = ((first.name,), start + 1) if norm else (first.inputs, start)
        products: dict[str, Linear] = {}
        while (node := self._at(stop)) and node.inputs == source and (linear := self._linear(node.operation)):
            products[node.name] = linear
            stop += 1
        if not products:
            return
        linears = tuple(products.values())
        if node and node.inputs == tuple(products) and (function := self._activation(node.operation)):
            yield Project(first.inputs, (node.name,), norm, linears, function), stop + 1 - start
        if node and len(products) == 1 and (stream := self._stream(stop - 1)):
            yield Project((*first.inputs, stream), (node.name,), norm, linears), stop + 1 - start
        yield Project(first.inputs, tuple(products), norm, linears), stop - start

    def _experts(self, start: int) -> Iterator[Match]:
        node, blocks = self.nodes[start], []
        mixture = _exactly(node, Experts)
        if not (mixture and self.abilities.experts):
            return
        for expert in mixture.experts:
            gate, up, down = map(self._linear, (expert.gate, expert.up, expert.down))
            if not (gate and up and down and (function := self._activation(expert.activation))):
                return
            blocks.append((Project((), (), None, (gate, up), function), Project((), (), None, (down,))))
        yield Route(node.inputs, (node.name,), tuple(blocks)), 1

    def _attention(self, start: int) -> Iterator[Match]:
        stop = start
        while any(_exactly(self._at(stop), kind) for kind in (Norm, Rope, Cache)):
            stop += 1
        scoring, weighing, mixing = (self._at(stop + offset) for offset in range(3))
        scores, softmax, mix = _exactly(scoring, Scores), _exactly(weighing, Softmax), _exactly(mixing, Mix)
        if not (scoring and weighing and mixing and scores and softmax and mix):
            return
        waiting = {node.name: node for node in self.nodes[start:stop]}

        def undo(name: str, kind: type[OperationT]) -> tuple[str, OperationT | None]:
            """The input and the operation of the node `name`, if it is of this kind and this step's to compute."""
            operation = _exactly(waiting.get(name), kind)
            return (waiting.pop(name).inputs[0], operation) if operation else (name, None)

        def heads(name: str) -> tuple[str, Heads]:
            count = self.graph[name].width // scores.head_size
            name, rope = undo(name, Rope)
            name, norm = undo(name, Norm)
            return name, Heads(count, norm, rope)

        caches = scoring.inputs[1], mixing.inputs[1]
        (written_keys, key_cache), (v, value_cache) = (undo(name, Cache) for name in caches)
        (q, queries), (k, keys) = heads(scoring.inputs[0]), heads(written_keys)
        sizes = {mix.head_size, self.graph[v].width // keys.count}
        for side in (queries, keys):
            sizes |= {side.norm.weight.shape[0]} if side.norm else set()
            sizes |= {side.rope.head_size} if side.rope else set()
        if (
            key_cache
            and value_cache
            and not waiting
            and (weighing.inputs, mixing.inputs[0]) == ((scoring.name,), weighing.name)
            and sizes == {scores.head_size}
            and softmax.heads == queries.count
            and queries.count % keys.count == 0
            and scores.head_map == mix.head_map == grouped(queries.count, keys.count)
        ):
            settings = scores.head_size, scores.scale, scores.cap, softmax.window
            yield Attend((q, k, v), (mixing.name,), queries, keys, *settings, caches), stop + 3 - start
