"""Grounds for a pair other than its own values or its readers'."""

import re
from collections.abc import Sequence

from layerdiff.analysis.matching.course import Course, Pair
from layerdiff.analysis.matching.lookalikes import Lookalikes
from layerdiff.analysis.matching.series import NUMBER
from layerdiff.analysis.matching.views import View
from layerdiff.graph.node import Graph, Node

_ROLES_IN_A_CHAIN = 3


def only_output(graph: Graph, views: Sequence[View], lookalikes: Lookalikes) -> View | None:
    """The one tensor that is as wide as the model's output, where no other node is."""
    *inner, output = graph
    if any(node.width == output.width for node in inner):
        return None
    fitting = [view for view in views if view.fills(output) and not view.layout.fused and view.layout.oddness <= 1]
    fitting = [view for view in fitting if not lookalikes.is_weight(view.series[0].record)]
    widths = {node.width for node in inner}
    # A padded vocabulary is a better guess than none, unless the tensor is just as wide as another node.
    fitting = [view for view in fitting if view.layout.columns is None or view.layout.total not in widths]
    if not fitting:
        return None
    best = min(fitting, key=lambda view: (view.layout.oddness, -len(view.rows)))
    rest = (view for view in fitting if view.layout.oddness == best.layout.oddness)
    return best if all(set(view.series) <= set(best.series) for view in rest) else None


def corroborate(course: Course, predicted: dict[int, str]) -> None:
    """Raise pairs of mere resemblance that are borne out by other layers, a name, or later tensors that deviate."""
    patterned = {(name, course.index.views[number]) for number, name in predicted.items()}
    roles: dict[str, set[str]] = {}  # of the inexact pairs that come after each node
    output = course.nodes[-1]
    for node in reversed(course.nodes):
        later, pair = roles.get(node.name, set()), course.pairs.get(node.name)
        if pair and pair.basis == "resemblance":
            chained = node is output or output.role in later or len(later) >= _ROLES_IN_A_CHAIN
            if (node.name, pair.views[0]) in patterned:
                pair.basis = "pattern"
            elif _is_spelt_like(pair.views[0].series[0].record.name, node):
                pair.basis = "spelling"
            elif chained and node.name not in course.cleared and not _disagrees(course, node.name, pair):
                pair.basis = "sequence"
        for source in () if pair and pair.exact else node.inputs:
            roles[source] = roles.get(source, set()) | later | ({node.role} if pair else set())


def _is_spelt_like(label: str, node: Node) -> bool:
    """As `Block1_Out` is like `layers.1.out`: the layer's number, and then just the role."""
    _, number, rest = label.rpartition(str(node.layer)) if node.layer is not None else ("", "-", label)
    numbers = [int(each) for each in NUMBER.findall(label)]
    in_layer = bool(number) and numbers[-1:] == [node.layer] * (node.layer is not None)
    return in_layer and re.findall("[a-z]+", rest.lower()) == node.role.split("_")


def _disagrees(course: Course, name: str, pair: Pair) -> bool:
    """Whether it alone is cut, among tensors that are whole."""
    cut = [not each.views[0].fills(course.graph[other]) for other, each in course.pairs.items()]
    return not pair.views[0].fills(course.graph[name]) and 2 * sum(cut) < len(cut)
