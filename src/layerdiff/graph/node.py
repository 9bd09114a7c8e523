"""Graphs of named operations. All of it is immutable: a changed graph is a new graph."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property

from layerdiff.graph.names import layer_of, role_of
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import Rounding
from layerdiff.weights.store import Store, Weight


@dataclass(frozen=True)
class Context:
    """What an operation may use besides its inputs."""

    store: Store
    run: Run
    rounding: Rounding
    rows: Array
    """The rows to compute, ascending."""
    keys: int
    """The number of leading rows that a spanning input holds."""
    columns: int | None = None
    """If set, only this many leading columns of the result will be read."""


@dataclass(frozen=True)
class Operation(ABC):
    """Takes and returns `[lanes, rows, width]`. Lanes are independent runs; a single lane stands for all."""

    @abstractmethod
    def apply(self, context: Context, *inputs: Array) -> Array: ...

    @property
    def spanning(self) -> tuple[int, ...]:
        """The inputs that hold the first `context.keys` rows, in place of `context.rows`."""
        return ()

    @property
    def looks_ahead(self) -> bool:
        """Whether a row may depend on later rows of its call."""
        return False

    @property
    def copies(self) -> bool:
        """Whether it only moves values, so that its result needs no rounding."""
        return False

    @property
    def core(self) -> "Operation":
        """The operation itself, without anything that a fault wrapped around it."""
        return self

    def weights(self) -> dict[str, Weight]:
        """The weights that it reads, by field name."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Weight)}


@dataclass(frozen=True)
class Node:
    name: str
    operation: Operation
    inputs: tuple[str, ...]
    width: int
    """0 where a row is `[heads, keys]`."""
    heads: int = 0
    """The number of heads that a row is divided into, if it is."""

    @cached_property
    def layer(self) -> int | None:
        return layer_of(self.name)

    @cached_property
    def role(self) -> str:
        return role_of(self.name)


class Graph:
    """Nodes in order of execution."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}

    def __getitem__(self, name: str) -> Node:
        return self.nodes[name]

    def __contains__(self, name: str) -> bool:
        return name in self.nodes

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    @cached_property
    def order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.nodes)}

    @cached_property
    def by_role(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for node in self:
            names.setdefault(node.role, []).append(node.name)
        return names

    @cached_property
    def layers(self) -> int:
        return len({node.layer for node in self} - {None})

    def sibling(self, node: Node, role: str, step: int = 0) -> Node | None:
        """The node with `role` in the layer of `node`, or `step` layers on."""
        return None if node.layer is None else self.nodes.get(f"layers.{node.layer + step}.{role}")

    def edited(self, changes: Mapping[str, Node]) -> "Graph":
        return Graph(changes.get(node.name, node) for node in self)
