"""Predicts a node's tensor from those of the same role in the other layers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from layerdiff.analysis.matching.course import Course
from layerdiff.analysis.matching.series import NUMBER
from layerdiff.analysis.matching.views import View

_Numbers = tuple[int, ...]
_Key = tuple[str, _Numbers]
"""What stays the same from layer to layer, and the numbers that may rise."""
_Points = list[tuple[int, _Key]]


def _by_name(view: View) -> _Key:
    """The 3 of `blk3_q` rises by one with each layer, and the 17 of `t17` by the tensors in a layer."""
    name = view.series[0].record.name
    return NUMBER.sub("#", name), tuple(map(int, NUMBER.findall(name)))


def _by_place(view: View) -> _Key:
    return "", (view.place,)


def predict(course: Course) -> dict[int, str]:
    """For views, by index, the node that the pattern gives them. The roles with most examples choose first."""
    examples: dict[str, dict[int, View]] = defaultdict(dict)
    for node in course.nodes:
        pair = course.pairs.get(node.name)
        if pair and node.layer is not None and len(pair.views) == 1 and pair.basis not in ("name", "resemblance"):
            examples[node.role][node.layer] = pair.views[0]
    examples = dict(sorted(examples.items(), key=lambda each: -len(each[1])))
    predicted: dict[int, str] = {}
    blocked: set[int] = set()
    views = list(enumerate(course.index.views))
    layouts = {view.layout for known in examples.values() for view in known.values()}
    for key in (_by_name, _by_place):
        numbers = {(key(view), view.layout, id(view.order)): at for at, view in views if view.layout in layouts}
        for role, line in _lines(examples, key).items():
            known = examples.pop(role).values()
            ((reading, _),) = Counter((view.layout, id(view.order)) for view in known).most_common(1)
            for name in course.graph.by_role[role]:
                number = numbers.get((line(course.graph[name].layer or 0), *reading))
                if number is not None and number not in blocked:
                    predicted[number] = name
                    blocked.update(course.index.rivals(course.index.views[number]))
    return predicted


def _lines(examples: Mapping[str, Mapping[int, View]], key: Callable[[View], _Key]) -> dict[str, Callable[[int], _Key]]:
    """For each role that follows a rule, its key by layer. All roles rise alike, which chance would not do."""
    points = {role: [(layer, key(view)) for layer, view in known.items()] for role, known in examples.items()}
    slopes = Counter(slope for each in points.values() for slope in _slopes(each))
    steps = sum(len(each) - 1 for each in points.values())
    shared = {tuple(filter(None, slope)) for slope, count in slopes.items() if count >= max(2, steps / 4)}
    lines = {}
    for role, each in points.items():
        own = [slope for slope in _slopes(each) if tuple(filter(None, slope)) in shared]
        own = own or [slope for slope in slopes if tuple(filter(None, slope)) in shared and len(slope) == 1]
        own = own or (_layer_counter(*each[0]) if key is _by_name else [])
        starts = Counter(
            (stem, tuple((numbers - layer * np.array(slope)).tolist()), slope)
            for slope in set(own)
            for layer, (stem, numbers) in each
            if len(numbers) == len(slope)
        )
        if starts and 2 * starts.most_common(1)[0][1] > len(each):
            lines[role] = _line(*starts.most_common(1)[0][0])
    return lines


def _line(stem: str, start: _Numbers, slope: _Numbers) -> Callable[[int], _Key]:
    return lambda layer: (stem, tuple(first + layer * step for first, step in zip(start, slope, strict=True)))


def _slopes(points: _Points) -> Iterator[_Numbers]:
    for (layer, (stem, numbers)), (later, (other_stem, others)) in pairwise(points):
        if stem == other_stem and numbers != others:
            slope, rest = np.divmod(np.subtract(others, numbers), later - layer)
            if not rest.any():
                yield tuple(slope.tolist())


def _layer_counter(layer: int, key: _Key) -> list[_Numbers]:
    """The first number of a name that is its layer, counted from 0 or 1, unless the name may just count tensors."""
    stem, numbers = key
    places = [at for at, number in enumerate(numbers) if number - layer in (0, 1)]
    if not places or not stem.partition("#")[2]:
        return []
    return [tuple(int(at == places[0]) for at in range(len(numbers)))]
