"""What a backend runs: fused groups of nodes, which read and write values `[rows, width]` under the nodes' names."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.graph.node import Node
from layerdiff.graph.operations import Linear, Norm
from layerdiff.graph.rope import Rope
from layerdiff.weights.store import Weight


@dataclass(frozen=True)
class Step:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def mixes_rows(self) -> bool:
        """Whether a token's result depends on other tokens, so that no row may be skipped before it."""
        return False


@dataclass(frozen=True)
class Plain(Step):
    """One node, computed by its own reference operation."""

    node: Node

    @property
    def mixes_rows(self) -> bool:
        return bool(self.node.operation.spanning)


@dataclass(frozen=True)
class LookUp(Step):
    """The tokens' rows of a table times `scale`, plus the positions' rows of a second table if there is one."""

    table: Weight
    position_table: Weight | None
    scale: float


@dataclass(frozen=True)
class Normalise(Step):
    """A norm of the whole first input, plus the second input if there is one."""

    norm: Norm


@dataclass(frozen=True)
class Project(Step):
    """Products of the first input, after its norm if there is one. Each has its own bias and soft cap.

    Without an activation, each product is an output, and a second input is added to the only one. With an activation,
    the output is that function of the first product, times the second product if there is one.
    """

    norm: Norm | None
    linears: tuple[Linear, ...]
    activation: str | None = None


@dataclass(frozen=True)
class Route(Step):
    """The sum of the experts' results for the first input, weighted by the second, which is 0 for an unused one."""

    experts: tuple[tuple[Project, Project], ...]
    """For each, its gated products and then its down projection. Their values have no names."""


@dataclass(frozen=True)
class Heads:
    """Queries or keys, and what is done to each head before it is used."""

    count: int
    norm: Norm | None
    rope: Rope | None


@dataclass(frozen=True)
class Attend(Step):
    """Causal, grouped attention on the inputs Q, K and V. It appends to a KV cache of its own."""

    queries: Heads
    keys: Heads
    head_size: int
    scale: float
    cap: float | None
    window: int | None
    caches: tuple[str, str]
    """The nodes that stand for the cached keys and values."""

    @property
    def mixes_rows(self) -> bool:
        return True


def wanted_rows_from(steps: Sequence[Step]) -> int:
    """The first step from which only the rows whose logits are wanted matter."""
    return max((index + 1 for index, step in enumerate(steps) if step.mixes_rows), default=0)
