"""Chooses the tensor of a node that none matches exactly: there may be none, or the engine may be wrong there."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np

from layerdiff.analysis.matching.course import WIDEST_TOLERANCE, Course, Pair
from layerdiff.analysis.matching.layouts import siblings
from layerdiff.analysis.matching.trials import FAVOUR, Option, Outcomes, Trial, rows_for
from layerdiff.analysis.matching.views import View
from layerdiff.graph.node import Node
from layerdiff.numerics.formats import Array

_MOST_RELATED = 4
_TRIED_ROWS = 1024  # over all lanes
_FEWEST_LANES = 8
_NEAREST = 6
_RECENT_NODES = 64
_PARTNERS_WITHIN = 2
_TELLING, _CLEAR, _ONE_ROW_EXACT, _PLAIN = 0.1, 1.0, 1.5, 3.5  # gains of evidence


class Chooser:
    def __init__(self, course: Course, expected: Mapping[str, list[int]]) -> None:
        """`expected` has the views that a name or the other layers point to, by node."""
        self._course, self._views, self._expected = course, course.index.views, expected
        self.fusable = {node.name: group for group in siblings(course.graph) for node in group}
        self.refuted: set[View] = set()
        """Views that resemble a node, but are not what the engine went on with."""

    def choose(self, node: Node, evidence: Mapping[int, float], blind: bool) -> dict[str, Pair]:
        """Among the views with `evidence` and the expected ones; if `blind`, also among those unrelated to the node."""
        course, views, likely = self._course, self._views, self._likely(node, evidence)
        if node.name not in course.last_reader or (likely and not views[likely[0]].fills(node)):
            return self._untested(node, likely[0], evidence) if likely else {}
        likely = [number for number in likely if views[number].fills(node)]
        unrelated, ordered = self._nearest(node) if blind else ([], False)
        numbers = list(dict.fromkeys([*likely, *unrelated[: _NEAREST if ordered else None]]))
        if not numbers:
            return {}
        numbers = numbers[: self._lanes(node, views[numbers[0]])]
        outcomes = self._try([node], [(views[number],) for number in numbers], far=bool(likely))
        spare = course.outline.spare
        due = spare is not None and course.favour(node) > 0 and (spare == 2 or bool(node.inputs))
        expected = np.isin(numbers, self._expected.get(node.name, unrelated[: due and ordered]))
        standing = np.array([evidence.get(number, 0.0) for number in numbers]) + FAVOUR * expected
        if outcomes.confirmed.any():
            best = np.where(outcomes.confirmed, standing + outcomes.strength, -1).argmax()
            return {node.name: Pair([views[numbers[best]]], "readers")}
        if found := self._with_partner(node, likely, unrelated, ordered):
            return found

        against = outcomes.refuted | (outcomes.gain < -_TELLING)
        self.refuted.update(views[number] for number in np.array(numbers)[against] if number in likely)
        if not likely and not expected.any():  # an unrelated tensor needs both its place in the trace and a clear gain
            clear = outcomes.gain > max(_CLEAR, outcomes.gain.max() - _CLEAR)
            standing = (self._is_placed(numbers, ordered) & clear) / np.arange(1, len(numbers) + 1)
        # Nearby tensors of the residual stream are all alike, and each helps a little. So resemblance decides.
        best = np.where(outcomes.refuted, 0, standing).argmax()
        helps = outcomes.gain[best] > _TELLING
        premature = outcomes.later[best] > standing[best] + FAVOUR * (course.favour(node) - (not helps))
        if not standing[best] or against[best] or (premature and not (due or expected[best])):
            return {}
        if helps:
            return {
                node.name: Pair(
                    [views[numbers[best]]], "readers" if outcomes.gain[best] > _ONE_ROW_EXACT else "sequence"
                )
            }
        if expected[best] and node.name not in self._expected:
            return {node.name: Pair([views[numbers[best]]], "resemblance")}
        return self._untested(node, numbers[best], evidence)

    def _is_placed(self, numbers: list[int], ordered: bool) -> Array:
        """Whether the trace itself puts views in about this layer. Slices are too many to be taken on that alone."""
        views, known = [self._views[number] for number in numbers], self._course.outline.layers
        return np.array([(ordered or view.place in known) and not view.layout.fused for view in views])

    def _likely(self, node: Node, evidence: Mapping[int, float]) -> list[int]:
        free = self._course.index.free
        related = [each for each in evidence if free[each] and self._course.outline.allows(self._views[each], node)]
        return list(
            dict.fromkeys(
                [*related[:_MOST_RELATED], *(each for each in self._expected.get(node.name, ()) if free[each])]
            )
        )

    def _untested(self, node: Node, number: int, evidence: Mapping[int, float]) -> dict[str, Pair]:
        view = self._views[number]
        if view.error(self._course.values[node.name][0]) < WIDEST_TOLERANCE:
            return {node.name: Pair([view], "values")}
        if number in self._expected.get(node.name, ()):
            return {node.name: Pair([view], "pattern")}
        first = view.layout.oddness <= 1 and evidence.get(number, -1) > max(evidence.values(), default=0) - 1e-6
        return {node.name: Pair([view], "resemblance")} if first else {}

    def _with_partner(self, node: Node, likely: list[int], unrelated: list[int], ordered: bool) -> dict[str, Pair]:
        """Where gate and up are both wrong, or Q and K, only the two together give the next tensor."""
        course, views = self._course, self._views
        lanes = self._lanes(node, views[[*likely, *unrelated][0]])
        count = _NEAREST if ordered else int(lanes**0.5)
        for other in self._partners(node):
            values = course.compute(other, [course.values[each] for each in other.inputs])
            theirs = self._likely(other, course.related(other, values))
            theirs = [number for number in theirs if views[number].fills(other)]
            blind = self._nearest(other)[0] if unrelated and other.inputs == node.inputs else []
            sides = [likely[:2] + (unrelated if blind else []), theirs[:2] + blind]
            pairs = product(*(list(dict.fromkeys(side))[:count] for side in sides))
            numbers = list(islice((each for each in pairs if _apart(views[each[0]], views[each[1]])), lanes))
            if not numbers:
                continue
            outcomes = self._try([node, other], [(views[one], views[two]) for one, two in numbers], far=not blind)
            # A fault that turns Q and K alike leaves the scores as they were.
            alike = np.array([one in likely and two in theirs for one, two in numbers])
            placed = self._is_placed([one for one, _ in numbers], ordered)
            holds = (
                outcomes.confirmed
                | (alike & outcomes.exact)
                | (outcomes.gain > np.where(alike, _CLEAR, np.where(placed, _PLAIN, np.inf)))
            )
            if holds.any():
                best = numbers[np.where(holds, outcomes.strength.round() + outcomes.confirmed, -1).argmax()]
                return {each.name: Pair([views[at]], "readers") for each, at in zip((node, other), best, strict=True)}
        return {}

    def _partners(self, node: Node) -> Iterator[Node]:
        """The open nodes just after one that do the same work beside it."""
        course, at = self._course, self._course.graph.order[node.name]
        for other in course.nodes[at + 1 : at + 1 + _PARTNERS_WITHIN]:
            beside = all(course.graph.order[source] < at for source in other.inputs)
            if beside and type(other.operation) is type(node.operation) and other.name not in course.pairs:
                yield other

    def _try(self, nodes: Sequence[Node], options: Sequence[Option], far: bool) -> Outcomes:
        self._course.keep_weights()
        return Trial(self._course, nodes, options).run(far)

    def _lanes(self, node: Node, view: View) -> int:
        return max(_TRIED_ROWS // rows_for(self._course, node, view), _FEWEST_LANES)

    def _may_be_unrelated(self, number: int, node: Node) -> bool:
        """Any slice of another model's residual stream adds up as well, so a slice needs some other reason."""
        view, index = self._views[number], self._course.index
        if number in index.void or not index.is_plainest(number) or not self._course.outline.allows(view, node):
            return False
        if view.layout.columns is None:
            return view.fills(node)
        return view.layout.fused and node.name in self.fusable and len(view.series[0].claims) != 1

    def _nearest(self, node: Node) -> tuple[list[int], bool]:
        """The free views that fill a node, nearest first to where the trace has got to; and whether the order of the
        trace has followed that of the graph so far."""
        course, at = self._course, self._course.graph.order[node.name]
        earlier = (course.pairs.get(each.name) for each in course.nodes[max(at - _RECENT_NODES, 0) : at])
        places = [-1] * (at <= _RECENT_NODES) + [pair.views[0].place for pair in earlier if pair] or [-1]
        steps = np.diff(places)
        follows = np.sum(np.abs(steps) <= _NEAREST) >= 0.75 * len(steps) and np.sum(steps >= 0) >= 0.7 * len(steps)
        ordered = follows and (len(steps) > 1 or course.outline.ends_with_output)

        def distance(number: int) -> tuple[int, int]:
            view = self._views[number]
            ahead = view.place - places[-1]
            return max(ahead, -_NEAREST * ahead), view.layout.oddness

        numbers = [number for number in course.index.candidates(node) if self._may_be_unrelated(number, node)]
        return sorted(numbers, key=distance), bool(ordered)


def _apart(first: View, second: View) -> bool:
    return first.series[0] is not second.series[0] or not first.overlaps(second)
