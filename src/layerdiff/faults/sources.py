"""The other tensors of a model that could be read in a weight's place."""

from collections.abc import Callable, Iterator
from functools import partial

from layerdiff.faults.definition import Edit, Site, Variant
from layerdiff.faults.edits import reweigh
from layerdiff.graph.experts import Experts
from layerdiff.graph.node import Node, Operation


def other_tensors(site: Site[Operation], field: str) -> Iterator[Variant]:
    """A variant for each tensor of the shape of the operation's weight `field`."""
    graph, own = site.graph, site.operation.weights().get(field)
    if own is None:
        return

    def taken_from(role: str | None, other_field: str, layer: Callable[[int], int]) -> Edit:
        def edit(node: Node) -> Node | None:
            name = role or node.role
            index = layer(graph.layers if node.layer is None else node.layer)
            source = graph.nodes.get(name if name in graph else f"layers.{index}.{name}")
            other = source.operation.core.weights().get(other_field) if source else None
            fits = other and (other.name, other.first)
            return reweigh(
                field,
                lambda right: (
                    other if other and other.shape == right.shape and fits != (right.name, right.first) else None
                ),
            )(node)

        return edit

    def fixed(layer: int) -> Callable[[int], int]:
        return lambda _: layer

    if site.node.layer is not None:
        for step, name in {-1: "the previous layer's", 1: "the next layer's"}.items():
            yield Variant(taken_from(None, field, partial(int.__add__, step)), name, {"source": name}, rare=step > 0)
        for layer in range(graph.layers) if site.evidence else (0,):
            name = f"layer {layer}'s"
            yield Variant(taken_from(None, field, fixed(layer)), name, {"source": name}, rare=layer > 0)
    alike = [
        (node, name)
        for node in graph
        if not isinstance(node.operation.core, Experts)
        for name, weight in node.operation.core.weights().items()
        if weight.shape == own.shape and (node.role, name) != (site.node.role, field)
        if weight.name != own.name or node.layer is None  # another part of a fused tensor is a wrong split
    ]
    for node, other_field in alike:
        name = node.role if other_field == field else f"{node.role} {other_field}"
        if node.layer in (site.node.layer, None):
            partners = {each.role for each, each_field in alike if each.layer == node.layer and each_field == field}
            # Where two operations alone have this shape, the same words fit both, and so a swap is one fault.
            mutual = partners == {node.role} and other_field == field and node.layer is not None
            edit = taken_from(node.role, other_field, int)
            yield Variant(
                edit, f"that of {name}", {"source": "its counterpart" if mutual else name}, rare=other_field != field
            )
        elif site.own or site.node.layer is None:
            source = f"layers.{node.layer}.{name}"
            yield Variant(
                taken_from(node.role, other_field, fixed(node.layer or 0)),
                f"that of {source}",
                {"source": source},
                True,
            )
