"""What a fault is, and what its definition may look at."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from layerdiff.errors import InputError
from layerdiff.graph.node import Graph, Node, Operation
from layerdiff.graph.plan import Changes
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import FLOAT32, Array, Format
from layerdiff.weights.store import Store

KINDS = (
    "bias",
    "norm",
    "mask",
    "position",
    "cache",
    "rope_pairing",
    "rope_frequency",
    "head_mapping",
    "activation",
    "dequantization",
    "routing",
    "wiring",
    "weight_source",
    "weight_layout",
    "missing_or_extra_op",
    "scale",
    "kernel",
    "precision",
)
"""The kinds that lie inside the graph, the most specific first."""

Edit = Callable[[Node], Node | None]
"""Makes a node faulty. It is tried on the same node of other layers too, and returns None where it does not apply."""

OperationT = TypeVar("OperationT", bound=Operation, covariant=True)


@dataclass(frozen=True)
class Variant:
    """One exact form of a fault. Variants of different nodes with equal `params` are the same fault."""

    edit: Edit
    detail: str = ""
    params: Mapping[str, Any] = field(default_factory=dict)
    rare: bool = False
    """Tried only when nothing common fits."""
    solved: bool = False
    """A table read off the trace. It yields to any simpler variant that fits as well."""
    partner: str = ""
    """A role that must have it too, where both are in the region."""


@dataclass(frozen=True)
class Family:
    """A fault with one positive number, which the search fits."""

    name: str
    edit: Callable[[float], Edit]
    grid: Sequence[float]
    """Where the fit starts."""
    correct: float | None = None
    """The value at which there is no fault, if there is one."""
    known: Mapping[str, float] = field(default_factory=dict)
    """Values that have a meaning, preferred where they fit."""
    params: Mapping[str, Any] = field(default_factory=dict)
    rare: bool = False
    may_vanish: bool = False
    """Zero is a value that engines really use."""
    imitable: tuple[float, float] = (0.0, 0.0)
    """Between these values, biased rounding does the same, so a fit there proves nothing."""


@dataclass(frozen=True)
class Evidence:
    """The engine's wrong numbers, at the last node for which they are known."""

    node: Node
    rows: Array
    observed: Array
    """`[rows, columns]`, as are `expected` and `spread`, the noise."""
    expected: Array
    spread: Array
    wrong: Array
    """A mask over the rows."""
    value: Callable[[str], Array]
    """`[tokens, width]` of an earlier node: the engine's own where captured."""
    outputs: Callable[[Sequence[Changes]], Array]
    """`[variants, rows, columns]` under each set of changes."""

    @property
    def fitting(self) -> Array:
        """Indices of every other wrong row. Fit on these, so that the rest can confirm."""
        indices: Array = self.wrong.nonzero()[0][::2]
        return indices


@dataclass(frozen=True)
class Site(Generic[OperationT]):
    """A node at which a fault is being looked for."""

    node: Node
    operation: OperationT
    graph: Graph
    store: Store
    run: Run
    onsets: Sequence[int] = ()
    """The positions at which the error may have begun, where early ones agree."""
    error: float = 1.0
    """The relative error to explain."""
    evidence: Evidence | None = None
    """None in a region of several layers."""
    simulated: bool = False
    """The evidence is a known fault's, and the search is for those that look like it."""
    working: Format = FLOAT32
    """The engine's working type."""

    @property
    def own(self) -> Evidence | None:
        """The evidence, if it is this node's whole output, and an engine's."""
        evidence = None if self.simulated else self.evidence
        if evidence is None or evidence.node.name != self.node.name or evidence.observed.shape[1] < self.node.width:
            return None
        return evidence


Variants = Callable[[Site[Any]], Iterable[Variant | Family]]


@dataclass(frozen=True)
class Fault:
    id: str
    on: type[Operation] | tuple[type[Operation], ...]
    explanation: str
    needs: str
    fix: str
    variants: Variants
    in_experts: bool = False
    """It is also tried on the operations inside the experts of a mixture."""

    @property
    def kind(self) -> str:
        return self.id.partition(".")[0]


REGISTRY: dict[str, Fault] = {}


def fault(
    fault_id: str,
    on: type[Operation] | tuple[type[Operation], ...],
    *,
    does: str,
    needs: str,
    fix: str,
    in_experts: bool = False,
) -> Callable[[Variants], Variants]:
    """Register the decorated function, which yields the variants of the fault `kind.name` at a site."""
    if fault_id.partition(".")[0] not in KINDS or "." not in fault_id:
        raise InputError(f"The fault id {fault_id!r} must be KIND.NAME, with one of these kinds: {', '.join(KINDS)}.")

    def register(variants: Variants) -> Variants:
        REGISTRY[fault_id] = Fault(fault_id, on, does, needs, fix, variants, in_experts)
        return variants

    return register
