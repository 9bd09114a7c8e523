"""Chooses the tensor of a node that none matches exactly: there may be none, or the engine may be wrong there."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice, product

import numpy as np

from layerdiff.analysis.matching.course import RELATED, WIDEST_TOLERANCE, Course, Pair
from layerdiff.analysis.matching.layouts import siblings
from layerdiff.analysis.matching.trials import Option, Outcomes, Trial, rows_for
from layerdiff.analysis.matching.views import View
from layerdiff.graph.node import Node

_MOST_RELATED = 4
_TRIED_ROWS = 1024  # over all lanes
_FEWEST_LANES = 8
_NEAREST = 6
_TELLING = 0.1  # a gain or loss of evidence
_FAVOUR = 0.5


class Chooser:
    def __init__(self, course: Course, expected: Mapping[str, Collection[int]]) -> None:
        """`expected` has the views that a name or the other layers point to, by node."""
        self._course, self._expected = course, expected
        self._siblings = {node.name: group for group in siblings(course.graph) for node in group}
        self.refuted: set[View] = set()
        """Views that resemble a node, but are not what the engine went on with."""

    def choose(self, node: Node, evidence: Mapping[int, float], blind: bool) -> dict[str, Pair]:
        """Among the views with `evidence` and the expected ones; if `blind`, also among those unrelated to the node."""
        course, views, free = self._course, self._course.index.views, self._course.index.free
        expected = [number for number in self._expected.get(node.name, ()) if free[number]]
        related = [number for number in evidence if free[number]][:_MOST_RELATED]
        likely = list(dict.fromkeys([*related, *expected]))
        whole = [number for number in likely if views[number].fills(node)]
        if node.name not in course.last_reader or (likely and not views[likely[0]].fills(node)):
            return self._untested(node, likely[0], evidence, expected) if likely else {}
        unrelated, ordered = self._nearest(node) if blind else ([], False)
        numbers = list(dict.fromkeys([*whole, *unrelated[: _NEAREST if ordered else None]]))
        if not numbers:
            return {}
        numbers = numbers[: self._lanes(node, views[numbers[0]])]
        outcomes = self._try([node], [(views[number],) for number in numbers], far=bool(whole))
        own = np.array([evidence.get(number, 0.0) for number in numbers])
        totals = own + outcomes.strength + _FAVOUR * np.isin(numbers, expected)
        if outcomes.confirmed.any():
            return {node.name: Pair([views[numbers[np.where(outcomes.confirmed, totals, -1).argmax()]]], "readers")}
        if unrelated and (found := self._with_sibling(node, [*whole[:2], *unrelated], ordered)):
            return found

        against = outcomes.refuted | (outcomes.gain < -_TELLING)
        self.refuted.update(views[number] for number in np.array(numbers)[against & (own >= RELATED)])
        # An unrelated tensor needs both its place in the trace and a clear gain.
        placed = np.isin(numbers, unrelated[:_NEAREST] * ordered) & (outcomes.gain > 1)
        premature = (outcomes.later > own + self._favour(node)) & ~np.isin(numbers, expected)
        possible = (np.isin(numbers, whole) | placed) & ~against & ~premature
        if not possible.any():
            return {}
        best = int(np.where(possible, totals, -1).argmax())
        if outcomes.gain[best] > _TELLING:
            return {node.name: Pair([views[numbers[best]]], "readers")}
        return self._untested(node, numbers[best], evidence, expected)

    def _untested(self, node: Node, number: int, evidence: Mapping[int, float], expected: list[int]) -> dict[str, Pair]:
        view = self._course.index.views[number]
        close = view.error(self._course.values[node.name][0]) < WIDEST_TOLERANCE
        if not close and number not in expected and (view.layout.oddness > 1 or number != next(iter(evidence))):
            return {}
        return {node.name: Pair([view], "values" if close else "pattern" if number in expected else "resemblance")}

    def _with_sibling(self, node: Node, numbers: Sequence[int], ordered: bool) -> dict[str, Pair]:
        """Where gate and up are both wrong, or Q and K, only the two together give the next tensor."""
        course, views = self._course, self._course.index.views
        group = self._siblings.get(node.name, [node])
        for other in group[group.index(node) + 1 :]:
            if other.name in course.pairs:
                continue
            expected = [number for number in self._expected.get(other.name, ()) if course.index.free[number]]
            sides = [list(dict.fromkeys(each)) for each in (numbers, [*expected, *self._nearest(other)[0]])]
            lanes = self._lanes(node, views[numbers[0]])
            count = _NEAREST if ordered else int(lanes**0.5)
            pairs = ((views[first], views[second]) for first, second in product(sides[0][:count], sides[1][:count]))
            options = list(islice((each for each in pairs if _apart(*each)), lanes))
            if options and (confirmed := self._try([node, other], options, far=False).confirmed).any():
                chosen = zip((node, other), options[confirmed.argmax()], strict=True)
                return {each.name: Pair([view], "readers") for each, view in chosen}
        return {}

    def _try(self, nodes: Sequence[Node], options: Sequence[Option], far: bool) -> Outcomes:
        return Trial(self._course, nodes, options, self._favour).run(far)

    def _lanes(self, node: Node, view: View) -> int:
        return max(_TRIED_ROWS // rows_for(self._course, node, view), _FEWEST_LANES)

    def _favour(self, node: Node) -> float:
        """The residual stream changes little within a layer. Its tensor is more likely of the role that the layer
        before was captured at, or else the layer's output."""
        course, at = self._course, self._course.graph.order[node.name]
        before = course.graph.sibling(node, node.role, -1)
        return _FAVOUR * (bool(before and before.name in course.pairs) + (at + 1 == course.ends[at]))

    def _may_be_unrelated(self, view: View, node: Node) -> bool:
        """Any slice of another model's residual stream adds up as well, so a slice needs some other reason."""
        if view.layout.columns is None:
            return view.fills(node)
        return view.layout.fused and node.name in self._siblings and len(view.series[0].claims) != 1

    def _nearest(self, node: Node) -> tuple[list[int], bool]:
        """The free views that fill a node, nearest first to where the trace has got to; and whether the order of the
        trace has followed that of the graph so far."""
        course, views, at = self._course, self._course.index.views, self._course.graph.order[node.name]
        earlier = (course.pairs.get(each.name) for each in course.nodes[max(at - 64, 0) : at])
        places = [pair.views[0].place for pair in earlier if pair and pair.views[0].place >= 0]
        start = places[-1] if places else 0
        steps = np.abs(np.diff(places if at > 64 else [0, *places]))
        ordered = len(steps) > 1 and np.mean(steps <= _NEAREST) >= 0.75
        numbers = [number for number in course.index.candidates(node) if self._may_be_unrelated(views[number], node)]

        def distance(number: int) -> tuple[bool, int, int]:
            view = views[number]
            return view.layout.placement.oddness > 0, abs(view.place - start), view.layout.oddness

        return sorted(numbers, key=distance), bool(ordered)


def _apart(first: View, second: View) -> bool:
    return first.series[0] is not second.series[0] or not first.overlaps(second)
