"""A fault, made definite: its form, the operations that it changes, and where it holds."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from layerdiff.faults.definition import Edit, Family, Fault
from layerdiff.faults.edits import scoped, within_scopes
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array

BETWEEN_TOKENS, COMMON, IN_ONE_OPERATION, RARE = range(4)
"""The tiers. The first holds the common faults that can spare the first token, which change few weights."""
_RELATING_TOKENS = {"q", "k", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache", "v_cache", "scores", "probs", "attn"}


@dataclass(frozen=True)
class Rows:
    """Some of the tokens of any run."""

    text: str
    select: Callable[[Run], Array] = field(compare=False)
    listed: bool = False
    """No rule picks them; they were read off the trace."""


DECODE = Rows("only in decode", lambda run: run.decoding)
PREFILL = Rows("only in prefill", lambda run: ~run.decoding)
LATER_CALLS = Rows("only after the first call", lambda run: run.calls > 0)
FIRST_CALL = Rows("only in the first call", lambda run: run.calls == 0)
LATER_CHUNKS = Rows("only in later prefill chunks", lambda run: (run.calls > 0) & ~run.decoding)


def from_position(start: int) -> Rows:
    return Rows(f"only from position {start} on", lambda run: run.positions >= start)


@dataclass(frozen=True, eq=False)
class Suspect:
    fault: Fault
    edits: Mapping[str, Edit]
    """By role."""
    params: Mapping[str, Any] = field(default_factory=dict)
    detail: str = ""
    rare: bool = False
    solved: bool = False
    twins: int = 1
    """The number of roles in the region that could have it."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """By role, the width that its edit was made for: in some models, layers differ in size."""

    families: Mapping[str, Family] = field(default_factory=dict)
    """By role, if it has a fitted number."""
    layers: frozenset[int | None] | None = None
    rows: Rows | None = None
    heads: tuple[int, ...] | None = None
    value_range: tuple[float, float] | None = None

    @property
    def family(self) -> Family | None:
        return next(iter(self.families.values()), None)

    @property
    def value(self) -> float:
        assert self.family
        return float(self.params[self.family.name])

    @property
    def key(self) -> tuple[str, str]:
        """Equal for the same fault in other operations and layers."""
        return self.fault.id, repr(sorted(self.params.items()))

    @property
    def partial(self) -> bool:
        """Whether it spares operations that could have it too."""
        return len(self.edits) < self.twins

    @property
    def restrictions(self) -> int:
        return (self.layers is not None) + (self.heads is not None) + (self.rows is not None)

    def tier(self, deep: bool) -> int:
        """When it is tried: the lowest first. A deep region is dear, so there the faults of shared code go first."""
        outside_layers = not {"embed", "final_norm", "logits"}.isdisjoint(self.edits) and len(self.edits) == 1
        if self.rare:
            return RARE
        if deep and self.partial and not outside_layers:
            return IN_ONE_OPERATION
        return BETWEEN_TOKENS if deep and self.edits.keys() <= _RELATING_TOKENS else COMMON

    @property
    def tailored(self) -> bool:
        """Whether a part of it is a table read off the trace."""
        return self.solved or bool(self.rows and self.rows.listed)

    @property
    def degenerate(self) -> bool:
        """Whether its fitted number could as well be zero, infinite or rounding, which makes it some other fault."""
        if self.family is None:
            return False
        low, high = self.family.imitable
        vanishes = self.value_range is not None and not self.value_range[0]
        return low < self.value < high or (vanishes and not self.family.may_vanish)

    def at(self, value: float) -> "Suspect":
        """This member of its family."""
        assert self.family
        edits = {role: family.edit(value) for role, family in self.families.items()}
        return replace(self, edits=edits, params={**self.params, self.family.name: value})

    def apply(self, node: Node) -> Node | None:
        edit = self.edits.get(node.role)
        if edit is None or (self.layers is not None and node.layer not in self.layers):
            return None
        if self.widths.get(node.role, node.width) != node.width:
            return None
        # A role can be another operation in another layer, as where only some layers have experts.
        faulty = within_scopes(edit, node) if isinstance(node.operation.core, self.fault.on) else None
        if faulty is None or (self.rows is None and self.heads is None):
            return faulty
        if self.heads and max(self.heads) >= node.heads:
            return None
        heads = tuple(head in self.heads for head in range(node.heads)) if self.heads else None
        return scoped(node, faulty, self.rows.select if self.rows else None, heads)


State = tuple[Suspect, ...]
"""Faults that hold together."""


def changes_of(state: Iterable[Suspect], graph: Graph, names: Collection[str]) -> dict[str, Node]:
    """The nodes among `names` that the suspects change."""
    changes: dict[str, Node] = {}
    for suspect in state:
        for role in suspect.edits:
            for name in graph.by_role.get(role, ()):
                if name in names and (node := suspect.apply(changes.get(name, graph[name]))):
                    changes[name] = node
    return changes
