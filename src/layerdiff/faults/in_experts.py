"""Carries the faults of a dense feed-forward block over to the experts of a mixture."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from layerdiff.faults.definition import Edit, Family, Fault, Site, Variant
from layerdiff.faults.edits import rebuild
from layerdiff.graph.experts import Expert, Experts
from layerdiff.graph.node import Node, Operation

_ROLES = {"gate": "ffn_gate", "up": "ffn_up", "activation": "ffn_act", "down": "ffn_out"}
_SHARED_CODE = {
    ("activation",): "",
    ("gate", "up", "down"): "every projection",
    ("gate", "up"): "the gate and up projections",
    ("down",): "the down projection",
}


def each_expert(make: Callable[[Expert], Expert | None]) -> Edit:
    """Replace each expert by `make(expert)`, where that gives one."""

    def changed(operation: Operation) -> Operation | None:
        if not isinstance(operation, Experts):
            return None
        made = [make(expert) for expert in operation.experts]
        experts = tuple(new or old for new, old in zip(made, operation.experts, strict=True))
        return replace(operation, experts=experts) if any(made) else None

    return rebuild(changed)


def extended_to_experts(fault: Fault) -> Fault:
    def variants(site: Site[Any]) -> Iterator[Variant | Family]:
        if not isinstance(site.operation, Experts):
            yield from fault.variants(site)
            return
        for parts, place in _SHARED_CODE.items():
            node = _as_node(site.operation.experts[0], parts[-1])
            if isinstance(node.operation, fault.on):
                dense = replace(site, node=node, operation=node.operation, evidence=None)
                yield from (_carried(each, parts, place) for each in fault.variants(dense))

    on = fault.on if isinstance(fault.on, tuple) else (fault.on,)
    return replace(fault, on=(*on, Experts), variants=variants, in_experts=False)


def _as_node(expert: Expert, part: str) -> Node:
    """The node that this part would be in a dense block."""
    width = (expert.down if part == "down" else expert.up).core.weights()["weight"].shape[0]
    return Node(_ROLES[part], getattr(expert, part), ("gate", "up") if part == "activation" else ("input",), width)


def _carried(dense: Variant | Family, parts: tuple[str, ...], place: str) -> Variant | Family:
    params = {**dense.params, "in": place} if place else dense.params
    if isinstance(dense, Family):
        return replace(dense, edit=lambda value: each_expert(partial(_edited, dense.edit(value), parts)), params=params)
    detail = ", ".join(filter(None, (dense.detail, place and f"in {place} of the experts")))
    return replace(dense, edit=each_expert(partial(_edited, dense.edit, parts)), detail=detail, params=params)


def _edited(edit: Edit, parts: tuple[str, ...], expert: Expert) -> Expert | None:
    changes = {}
    for part in parts:
        node = _as_node(expert, part)
        # An expert sees its own tokens and its own inputs only.
        if (faulty := edit(node)) and faulty.inputs == node.inputs and not faulty.operation.spanning:
            changes[part] = faulty.operation
    return replace(expert, **changes) if changes else None
