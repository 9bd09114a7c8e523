"""Faults of models with local and global layers, in which a layer gets what belongs to the other kind."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from layerdiff.faults.definition import Edit, Site, Variant
from layerdiff.graph.attention import Softmax
from layerdiff.graph.node import Graph, Node


def local_layers(graph: Graph) -> list[bool]:
    """Whether each layer has a sliding window. Empty unless all attend, some with one and some without."""
    softmaxes = (node.operation.core for node in graph if node.role == "probs")
    local = [bool(each.window) for each in softmaxes if isinstance(each, Softmax)]
    return local if len(set(local)) == 2 and len(local) == graph.layers else []


def from_other_kind(site: Site[Any], borrow: Callable[[Any], Edit], what: str) -> Iterator[Variant]:
    """`borrow` makes the edit from the same operation in a layer of the other kind."""
    graph, local = site.graph, local_layers(site.graph)

    def edit(layers: list[bool], node: Node) -> Node | None:
        if node.layer is None or not layers[node.layer]:
            return None
        other = graph.nodes.get(f"layers.{local.index(not local[node.layer])}.{node.role}")  # it may have no RoPE
        return other and borrow(other.operation.core)(node)

    if not local:
        return
    if site.evidence:  # one layer is searched, and the layers that share its fault are found afterwards
        own, other = ("local", "global") if local[site.node.layer or 0] else ("global", "local")
        detail = f"layer {site.node.layer} is {own}, and has the {what} of a {other} layer"
        yield Variant(partial(edit, [True] * len(local)), detail, {"takes": what})
        return
    period = local.index(False) + 1
    patterns = {
        "all layers are taken to be global": [False] * len(local),
        "all layers are taken to be local": [True] * len(local),
        "the two kinds are swapped": [not each for each in local],
        f"the first of each {period} layers is taken to be global": [layer % period > 0 for layer in range(len(local))],
        "every other layer is taken to be global": [layer % 2 == 0 for layer in range(len(local))],
    }
    seen = [local]
    for name, taken in patterns.items():
        if taken not in seen:
            seen.append(taken)
            wrong = [theirs != ours for theirs, ours in zip(taken, local, strict=True)]
            yield Variant(partial(edit, wrong), f"for the {what}, {name}", {"takes": what, "pattern": name})
