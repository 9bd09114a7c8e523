"""Exact pairs that the next node shows to be wrong after all."""

from collections.abc import Mapping

import numpy as np

from layerdiff.analysis.matching.course import Course, Pair
from layerdiff.graph.node import Node
from layerdiff.numerics.formats import Array


def move_on(course: Course, node: Node, computed: dict[str, Array]) -> bool:
    """An operation that changes its input by less than the tolerance: the input's tensor may be its own.

    `computed` has each node's values before its pair was written over them.
    """
    values = computed[node.name]
    for source in node.inputs:
        pair = course.pairs.get(source)
        if not pair or pair.basis != "values" or source not in computed or node.operation.copies:
            continue
        view, before = pair.views[0], computed[source]
        if before.shape != values.shape or (view.order is not None and not node.heads) or view.series[0].firm:
            continue
        if np.abs(values[0, -1] - before[0, -1]).sum() > 4 * course.tolerance * np.abs(before[0, -1]).sum():
            continue
        unpinned = course.compute(node, [before if each == source else course.values[each] for each in node.inputs])
        if (error := view.error(unpinned[0])) < 0.8 * view.error(before[0]):
            course.remove(source)
            course.values[source] = before
            course.add(node.name, Pair(pair.views, "values", error=error))
            course.clear(node)
            computed[node.name] = unpinned
            return True
    return False


def exchange(course: Course, node: Node, fusable: Mapping[str, list[Node]]) -> dict[str, Pair]:
    """Where two weights changed places, each result matches the other node. What is done with them tells which is
    which. Returns the two pairs the other way round, if so."""
    first = course.graph[node.inputs[0]] if node.inputs and not node.operation.copies else None
    for second in fusable.get(first.name, ()) if first else ():
        assert first
        one, other = course.pairs.get(first.name), course.pairs.get(second.name)
        if second is first or second.width != first.width or second.name not in course.values:
            continue
        if not (one and other and one.basis == other.basis == "values") or one.views[0].series[0].firm:
            continue
        # A node that reads both may as well have its inputs the wrong way round. Then only the order tells.
        in_order = 0 < one.views[0].place - other.views[0].place <= 2 and course.outline.ends_with_output
        if second.name in node.inputs and not in_order:
            continue
        swapped = {first.name: course.values[second.name], second.name: course.values[first.name]}
        values = course.compute(node, [swapped.get(each, course.values[each]) for each in node.inputs])
        fits = course.index.compare(node, values, course.floor)
        changes = values.shape != swapped[first.name].shape or other.views[0].error(values[0]) > 2 * course.tolerance
        if changes and (fits.early < course.tolerance).any():
            pairs = {first.name: Pair(other.views, "readers"), second.name: Pair(one.views, "readers")}
            return dict(sorted(pairs.items(), key=lambda each: course.graph.order[each[0]]))
    return {}
