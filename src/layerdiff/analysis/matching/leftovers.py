"""Says why each tensor without a node was left out, and whether it could hide a fault."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from layerdiff.analysis.matching.course import Course
from layerdiff.analysis.matching.layouts import Layout
from layerdiff.analysis.matching.lookalikes import Lookalikes, copies
from layerdiff.analysis.matching.series import Series, Stray
from layerdiff.analysis.matching.views import View
from layerdiff.graph.node import Node


@dataclass(frozen=True)
class Leftover:
    reason: str
    standing: Literal["harmless", "unknown", "suspect"]
    """Known to be no node's value; not known; or possibly the wrong value of a node that nothing else checks."""
    guess: str = ""
    """The node that it may be."""


BY_PRODUCT = Leftover("it is a by-product that later tensors were not computed from", "harmless")


def unchecked_nodes(course: Course) -> set[str]:
    """The nodes that have no pair, and lead to none."""
    covered: set[str] = set()
    for node in reversed(course.nodes):
        if node.name in course.pairs or node.name in covered:
            covered.update((node.name, *node.inputs))
    return course.graph.nodes.keys() - covered


def explain_leftovers(
    course: Course,
    strays: Sequence[Stray],
    evidence: Mapping[str, Mapping[int, float]],
    predicted: Mapping[int, str],
    refuted: Collection[View],
    lookalikes: Lookalikes,
) -> dict[Stray, Leftover]:
    views = course.index.views
    paired = [stray for pair in course.pairs.values() for view in pair.views for stray in view.series]
    left = list(dict.fromkeys(strays).keys() - set(paired))
    left.sort(key=lambda stray: stray.place)
    repeats = copies((each.record for each in left), (each.record for each in paired)) if left else {}
    nearest: dict[int, tuple[float, str]] = {}
    for name, known in evidence.items():
        for number, value in known.items():
            nearest[number] = max(nearest.get(number, (0.0, "")), (value, name))
    unchecked = [course.graph[name] for name in sorted(unchecked_nodes(course), key=course.graph.order.__getitem__)]
    pieced = {name: pair for name, pair in course.pairs.items() if not course.is_whole(course.graph[name], course.stop)}
    cut = not course.pairs or any(not pair.views[0].fills(course.graph[name]) for name, pair in course.pairs.items())
    places = [course.pairs[node.name].views[0].place for node in course.nodes if node.name in course.pairs]
    last_place = places[-1] if len(places) > 3 and np.mean(np.diff(places) >= 0) > 0.8 else -1

    def explain(stray: Stray) -> Leftover:
        numbers = course.index.of_stray.get(stray, [])
        if described := lookalikes.describe(stray.record):
            return Leftover(described, "harmless")
        for name in (predicted[number] for number in numbers if predicted.get(number, "") in course.graph):
            if name not in course.pairs:
                return Leftover("the engine did not go on from it as in the other layers", "suspect", name)
        if id(stray.record) in repeats:
            return Leftover("it is a copy of another tensor", "harmless")
        if not numbers:
            return Leftover("no node has its name or its shape", "unknown")
        plain = [views[number] for number in numbers if views[number].layout.oddness <= 1]
        _, like = max((nearest.get(number, (0.0, "")) for number in numbers), default=(0.0, ""))
        if like in pieced and any(_fills_gap(view, pieced[like].views) for view in plain):
            return Leftover("it is not the node's value, though the other tokens' tensors are", "suspect", like)
        if like in course.cleared or (like not in course.pairs and any(views[each] in refuted for each in numbers)):
            return BY_PRODUCT
        fitting = (
            node.name
            for node in unchecked
            for view in plain
            if view.layout.fits(node) and (cut or view.fills(node)) and stray.place > last_place
        )
        guess = next(fitting, "")
        guess = like if guess and like and like not in course.pairs else guess
        return Leftover("its values match no node", "suspect" if guess else "unknown", guess)

    return {stray: explain(stray) for stray in left} | _unpaired_columns(course, unchecked)


def _unpaired_columns(course: Course, unchecked: Sequence[Node]) -> dict[Stray, Leftover]:
    """The fused tensors of which only a part has a node."""
    parts: dict[Series, list[tuple[Node, Layout]]] = defaultdict(list)
    for name, pair in course.pairs.items():
        for view in pair.views:
            parts[view.series] += [(course.graph[name], view.layout)] * view.layout.fused
    found: dict[Stray, Leftover] = {}
    for series, held in parts.items():
        if held and sum(layout.width for _, layout in held) < held[0][1].total:
            guess = next((node.name for node in unchecked if node.inputs == held[0][0].inputs), "")
            why = Leftover("some of its columns match no node", "suspect" if guess else "harmless", guess)
            found |= dict.fromkeys(series, why)
    return found


def _fills_gap(view: View, paired: Sequence[View]) -> bool:
    held = np.concatenate([each.rows for each in paired])
    return view.layout.width == paired[0].layout.width and not np.isin(view.rows, held).any()
