"""The nodes of a traced graph while it is made, each with all that went into it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

from layerdiff.graph.node import Operation
from layerdiff.models.traced import Layout
from layerdiff.models.traced.network import Call
from layerdiff.numerics.formats import Array

COPIES = frozenset({"clone", "to_copy", "copy", "unsafe_view", "cat", "unsafe_split"})
PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})


@dataclass(frozen=True, eq=False)
class Site:
    """Where a value can be read, and replaced. A router's `product` is its output at the moment that it is made."""

    call: Call
    side: Literal["input", "output", "product"]
    layout: Layout
    turn: int
    """How often the module had run before."""
    second_values: Array = field(repr=False)
    """`[tokens, width]` in the second run."""

    @property
    def path(self) -> str:
        return self.call[-1][0]

    @property
    def label(self) -> str:
        return f"{self.path}.input" if self.side == "input" else self.path or "logits"


@dataclass(eq=False)
class Core:
    """Softmax attention: queries, keys and values `[heads, tokens, size]`, and what each was made from."""

    operands: list[Array]
    flows: list["Flow"]
    scores: Array | None = None
    """As they enter the softmax."""


@dataclass(frozen=True)
class Flow:
    """All that went into a tensor since the sites before it."""

    sites: frozenset[Site] = frozenset()
    calls: frozenset[Call] = frozenset()
    parameters: frozenset[str] = frozenset()
    buffers: frozenset[int] = frozenset()
    operations: frozenset[str] = frozenset()
    """Those on values that depend on the tokens, as are the `constants`."""
    constants: frozenset[float] = frozenset()
    cores: frozenset[Core] = frozenset()
    tokens: bool = False

    @property
    def varies(self) -> bool:
        return self.tokens or bool(self.sites)

    def __or__(self, other: "Flow") -> "Flow":
        return Flow(*(getattr(self, name) | getattr(other, name) for name in _FIELDS))


_FIELDS = [each.name for each in fields(Flow)]


@dataclass(eq=False)
class Step:
    """A node in the making."""

    values: Array
    """`[tokens, width]` in the first run."""
    layer: int | None
    inputs: list["Step"]
    flow: Flow = Flow()
    sites: list[Site] = field(default_factory=list)
    """All that hold this value. The first is where it is made."""
    heads: int = 0
    operation: Operation | None = None
    """None for what only the model's own code can compute."""
    role: str | None = None
    parts: list[tuple["Step", Array]] = field(default_factory=list)
    """The steps that take the place of a fused one, with their columns."""

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    @property
    def pieces(self) -> Sequence[tuple["Step", Array | None]]:
        """Its parts, or else itself."""
        return self.parts or [(self, None)]

    @property
    def name(self) -> str:
        return str(self.role) if self.layer is None else f"layers.{self.layer}.{self.role}"


def readers_of(steps: Iterable[Step]) -> dict[Step, list[Step]]:
    readers: dict[Step, list[Step]] = defaultdict(list)
    for step in steps:
        for source in step.inputs:
            readers[source].append(step)
    return readers


def in_order(last: Step, steps: Iterable[Step]) -> list[Step]:
    """The steps that lead to `last`: in their own order, with any new step just before the first that reads it."""
    needed, waiting = {last}, [last]
    while waiting:
        fresh = set(waiting.pop().inputs) - needed
        needed |= fresh
        waiting += fresh
    ordered: dict[Step, None] = {}

    def add(step: Step) -> None:
        for each in step.inputs:
            if each not in ordered:
                add(each)
        ordered[step] = None

    for step in steps:
        if step in needed:
            add(step)
    return list(ordered)
