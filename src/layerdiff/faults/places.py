"""Finds the earlier nodes that a faulty operation could read."""

from collections.abc import Callable

from layerdiff.graph.node import Graph, Node


def relative(graph: Graph, role: str, step: int = 0) -> Callable[[Node], Node | None]:
    """Finds the earlier node with `role`, `step` layers from a node. The `out` before layer 0 is `embed`."""

    def find(node: Node) -> Node | None:
        layer = (graph.layers if node.layer is None else node.layer) + step
        name = "embed" if (role, layer) == ("out", -1) else role if role in graph else f"layers.{layer}.{role}"
        return graph[name] if name in graph and graph.order[name] < graph.order[node.name] else None

    return find


def earlier_values(graph: Graph, node: Node, width: int) -> list[tuple[str, int]]:
    """The role and layer step of each value of `width` that a buffer could still hold when `node` runs."""
    layer = graph.layers if node.layer is None else node.layer
    places = [(each.role, 0) for each in graph if each.layer == node.layer and each.width == width]
    places += [(each.role, -1) for each in graph if each.layer == max(layer - 1, 0) and each.width == width]
    return [(role, step) for role, step in places if layer == 0 or relative(graph, role, step)(node)]


def place_text(role: str, step: int) -> str:
    return f"the previous layer's {role}" if step else role
