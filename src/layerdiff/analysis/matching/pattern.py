"""Predicts a node's tensor from those of the same role in the other layers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from layerdiff.analysis.matching.course import Course
from layerdiff.analysis.matching.series import NUMBER
from layerdiff.analysis.matching.views import View

_Key = tuple[str, tuple[int, ...]]
"""What stays the same from layer to layer, and the numbers that may rise."""


def _by_name(view: View) -> _Key:
    """The 3 of `blk3_q` rises by one with each layer, and the 17 of `t17` by the tensors in a layer."""
    name = view.series[0].record.name
    return NUMBER.sub("#", name), tuple(map(int, NUMBER.findall(name)))


def _by_place(view: View) -> _Key:
    return "", (view.place,)


def predict(course: Course) -> dict[int, str]:
    """For views, by index, the node that the pattern gives them. The roles with most examples choose first."""
    examples: dict[str, dict[int, View]] = defaultdict(dict)
    for name, pair in course.pairs.items():
        node = course.graph[name]
        if node.layer is not None and len(pair.views) == 1 and pair.basis not in ("name", "resemblance"):
            examples[node.role][node.layer] = pair.views[0]
    views = course.index.views
    numbers = {
        key: {(key(view), view.layout, id(view.order)): number for number, view in enumerate(views)}
        for key in (_by_name, _by_place)
    }
    predicted: dict[int, str] = {}
    blocked: set[int] = set()
    for role, known in sorted(examples.items(), key=lambda each: -len(each[1])):
        layout, order = Counter((view.layout, id(view.order)) for view in known.values()).most_common(1)[0][0]
        key, keys = next(((key, keys) for key in numbers if (keys := _line(known, key))), (_by_name, None))
        for name in course.graph.by_role[role] if keys else ():
            assert keys
            number = numbers[key].get((keys(course.graph[name].layer or 0), layout, order))
            if number is not None and number not in blocked:
                predicted[number] = name
                blocked.update(course.index.rivals(views[number]))
    return predicted


def _line(known: dict[int, View], key: Callable[[View], _Key]) -> Callable[[int], _Key] | None:
    """The rule that gives most of the examples their keys, by layer, if chance cannot explain it."""
    points = sorted((layer, key(view)) for layer, view in known.items())
    rules = Counter(_rules(points))
    if not rules:
        return None
    (stem, start, slope), support = rules.most_common(1)[0]
    counts_layers = key is _by_name and sorted(slope)[-2:] in ([1], [0, 1]) and min(slope) >= 0
    if 2 * support < len(points) - 1 or (support < 2 and not counts_layers):
        return None
    return lambda layer: (stem, tuple((np.array(start) + layer * np.array(slope)).tolist()))


def _rules(points: list[tuple[int, _Key]]) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    if len(points) == 1:
        ((layer, (stem, numbers)),) = points
        slope = np.isin(numbers, (layer, layer + 1)).astype(int)
        if slope.any() and stem.strip("#").count("#"):  # a name that ends in its only number may just count tensors
            yield stem, tuple((numbers - layer * slope).tolist()), tuple(slope.tolist())
    for (layer, (stem, numbers)), (later, (other_stem, others)) in pairwise(points):
        if stem == other_stem and numbers != others:
            slope, rest = np.divmod(np.subtract(others, numbers), later - layer)
            if not rest.any():
                yield stem, tuple((numbers - layer * slope).tolist()), tuple(slope.tolist())
