"""Gives unnamed lists of chosen experts, and of their weights, the form of their nodes, so that they can be matched."""

from layerdiff.dialects.expert_choices import spread_over_experts
from layerdiff.graph.experts import Choose
from layerdiff.graph.node import Graph
from layerdiff.trace.trace import Named, Record

_NEIGHBOURS = (1, -1, 2, -2)


def spread_unnamed(tensors: Named, graph: Graph) -> Named:
    """Integers `[tokens, chosen]` are taken for ids, and the nearest floats of that shape for their weights."""
    choice = next((node for node in graph if isinstance(node.operation, Choose)), None)
    if choice is None:
        return tensors
    assert isinstance(choice.operation, Choose)
    weighing = next(node.name for node in graph if choice.name in node.inputs)
    open_lists = {
        place: record
        for place, (name, record) in enumerate(tensors)
        if name not in graph and record.shape[-1:] == (choice.operation.count,) and record.size
    }
    result = list(tensors)
    for place, ids in list(open_lists.items()):
        if "int" in ids.type:
            near = [place + step for step in _NEIGHBOURS if _belong(open_lists.get(place + step), ids)][:1]
            named = [(choice.name, ids), *((weighing, open_lists.pop(other)) for other in near)]
            for at, (_, record) in zip((place, *near), spread_over_experts(named, Graph([choice])), strict=True):
                result[at] = tensors[at][0], record
    return result


def _belong(weights: Record | None, ids: Record) -> bool:
    return weights is not None and "float" in weights.type and (weights.shape, weights.call) == (ids.shape, ids.call)
