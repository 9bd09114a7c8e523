"""Walks the graph once, and gives each node the tensor that holds its values, if there is one.

Exact matches are taken at once, so a healthy engine costs one forward pass. The nodes that are left open are looked at
again a layer later, when it is known which tensors found no better place.
"""

from collections.abc import Mapping
from itertools import islice

import numpy as np

from layerdiff.analysis.matching.choosing import Chooser
from layerdiff.analysis.matching.course import WIDEST_TOLERANCE, Course, Pair, ranked
from layerdiff.analysis.matching.second_thoughts import exchange, move_on
from layerdiff.graph.node import Node
from layerdiff.numerics.formats import Array

_REMEMBERED = 8
_FAR_MORE = 1.2  # in evidence


class Walk:
    def __init__(
        self, course: Course, claimed: Mapping[str, list[int]], predicted: Mapping[int, str], thorough: bool
    ) -> None:
        """`claimed` has the views that are named after each node, and `predicted` the only node that some may match.
        A `thorough` walk that has lost the engine's values looks for them in every layer, not only in the next."""
        self._course, self._reserved, self._thorough = course, predicted, thorough
        self._predicted = {name: [number] for number, name in predicted.items()}
        self._expected = {**claimed, **self._predicted}
        self.chooser = Chooser(course, self._expected)
        self.evidence: dict[str, dict[int, float]] = {}
        """For each node, the views that resemble it and were free at the time, the best first."""
        self._computed: dict[str, Array] = {}
        self._examined: set[str] = set()
        self._head = 0

    def run(self) -> None:
        course = self._course
        behind = 0
        while behind < len(course.nodes):
            if self._head < course.next_end(behind):
                self._head += 1
                self._visit(course.nodes[self._head - 1])
                continue
            end = course.ends[behind]
            troubled = self._is_troubled(behind)
            for at in range(behind, end):
                behind = at + 1
                if self._examine(at, troubled):
                    break
            if behind == end:
                self._forget(end)
                if not course.index.free.any() and self.evidence.keys() >= self._unchecked():
                    return

    def _unchecked(self) -> set[str]:
        """The nodes that the walk must reach even if no tensor is left: all, while a weak pair may be overturned."""
        bases = {name: pair.basis for name, pair in self._course.pairs.items() if pair.basis != "name"}
        return set(self._course.graph.nodes if "resemblance" in bases.values() else bases)

    def _visit(self, node: Node) -> None:
        course = self._course
        pair = course.pairs.get(node.name)
        if pair and self._needs_no_replay(node, pair):
            values = np.zeros((1, course.stop, node.width or node.heads * course.stop), np.float32)
        else:
            values = self._computed[node.name] = course.compute(node, [course.values[each] for each in node.inputs])
        course.values[node.name] = values
        if pair is None:
            self._look_up(node, values)
        elif node.name in self._computed:
            self.evidence.setdefault(node.name, {})
            fits = course.compare(pair.views[0], values)
            if fits and fits.early[0, 0] < course.tolerance:
                course.clear(node)
        if node.name in course.values:
            course.values[node.name] = course.pinned(node, self._computed.get(node.name, values))

    def _needs_no_replay(self, node: Node, pair: Pair) -> bool:
        course = self._course
        settled = pair.exact or (pair.basis == "name" and all(each in course.pairs for each in node.inputs))
        return settled and node.name not in self._computed and course.is_whole(node, course.stop)

    def _look_up(self, node: Node, values: Array) -> None:
        course = self._course
        fits = course.index.compare(node, values, course.floor)
        free = course.index.free
        allowed = (each for each in ranked(fits).items() if free[each[0]] and self._may_hold(each[0], node))
        self.evidence[node.name] = dict(islice(allowed, _REMEMBERED))
        exact = [each for each in fits.views[fits.early[0] < course.tolerance].tolist() if self._may_hold(each, node)]
        exact = [each for each in exact if not self._is_part_of_another(each, node)]
        if pair := self._exact_pair(node, exact, values[0]):
            course.add(node.name, pair)
            course.clear(node)
        elif move_on(course, node, self._computed):
            return
        elif exchanged := exchange(course, node, self.chooser.fusable):
            for name in exchanged:
                course.remove(name)
            self._commit(exchanged)
        elif node.name not in self._examined and (node.name in self._predicted or self._repeats_fault(node)):
            self._commit(self._choose(node, blind=True))

    def _may_hold(self, number: int, node: Node) -> bool:
        stray = self._course.index.views[number].series[0]
        return node.name in stray.claims if stray.firm else self._reserved.get(number, node.name) == node.name

    def _is_part_of_another(self, number: int, node: Node) -> bool:
        """Where a fused weight is split wrongly, a part of one node's tensor holds the values of the next node."""
        course, views = self._course, self._course.index.views
        if views[number].layout.columns is None:
            return False
        beside = (each for each in self._computed if course.graph[each].inputs == node.inputs and each != node.name)
        best = (next(iter(self.evidence[name]), None) for name in beside if name not in course.pairs)
        whole = (views[each] for each in best if each is not None and views[each].layout.columns is None)
        return any(view.series == views[number].series for view in whole)

    def _exact_pair(self, node: Node, numbers: list[int], expected: Array) -> Pair | None:
        """The best of the views whose samples match. Where each call has a tensor of its own, the best for each."""
        course, views = self._course, self._course.index.views
        likely = self._expected.get(node.name, ())
        numbers = sorted(numbers, key=lambda number: (-len(views[number].rows), not views[number].fills(node)))
        pair, covered = Pair([], "values"), np.zeros(len(course.run), bool)
        while numbers:
            rows = views[numbers[0]].rows
            errors = {each: views[each].error(expected) for each in numbers if np.array_equal(views[each].rows, rows)}
            # What starts like the node and goes on otherwise is faulty, unless it was only guessed to be cut or padded.
            plain = (each for each in errors if views[each].fills(node) and not views[each].layout.oddness)
            usable = {each: errors[each] for each in (*plain, *(e for e in errors if errors[e] < WIDEST_TOLERANCE))}
            numbers = [each for each in numbers if each not in errors]
            if not usable:
                continue
            least = min(usable.values())
            twins = [each for each in usable if usable[each] <= 1.001 * least + 1e-7]
            best = min(
                twins,
                key=lambda n: (n not in likely, not views[n].fills(node), views[n].layout.oddness, views[n].place, n),
            )
            pair.views.append(views[best])
            pair.error = max(pair.error or 0, usable[best])
            covered[rows] = True
            rivals = set(course.index.rivals(views[best]))
            numbers = [each for each in numbers if each not in rivals and not covered[views[each].rows].any()]
        return pair if pair.views else None

    def _repeats_fault(self, node: Node) -> bool:
        before = self._course.graph.sibling(node, node.role, -1)
        pair = before and self._course.pairs.get(before.name)
        return bool(pair and not pair.exact and pair.basis != "name" and pair.views[0].fills(node))

    def _peaks_at(self, at: int) -> bool:
        """Whether the view that a node resembles most is still free, and resembles no later node more."""
        course = self._course
        known, free = self.evidence.get(course.nodes[at].name, {}), course.index.free
        evidence = max(known.values(), default=0.0)
        number = next((each for each in known if known[each] > evidence - 1e-6 and free[each]), None)
        if number is None:
            return False
        return all(
            self.evidence.get(node.name, {}).get(number, 0) <= evidence for node in course.nodes[at : self._head]
        )

    def _may_be_the_one(self, at: int) -> bool:
        """Where each layer has one tensor as wide as the residual stream: whether that may be this node's."""
        course = self._course
        node, output = course.nodes[at], course.nodes[course.ends[at] - 1]
        number, evidence = next(iter(self.evidence.get(node.name, {}).items()), (-1, 0.0))
        stands_out = evidence > self.evidence.get(output.name, {}).get(number, 0) + _FAR_MORE
        if node.width != course.outline.stream.width or stands_out:
            return True
        return course.favour(node) > 0 and not course.has_stream_tensor(node)

    def _is_troubled(self, first: int) -> bool:
        """Whether a layer seems to hold a fault: a tensor fits best there but not exactly, or nothing fits after it."""
        course = self._course
        end = course.ends[first]
        names = [node.name for node in course.nodes[first : self._head]]
        if any(self._peaks_at(at) and names[at - first] not in course.cleared for at in range(first, end)):
            return True
        if any(name in course.pairs and not course.pairs[name].exact and name in self._computed for name in names):
            return True
        found = (node.name in course.pairs for node in course.nodes[max(first - 1, 0) : end])
        return not any(name in course.pairs for name in names[end - first :]) and (
            self._thorough or not first or any(found)
        )

    def _examine(self, at: int, troubled: bool) -> bool:
        course = self._course
        node = course.nodes[at]
        if node.name in course.pairs or node.name in self._examined or not course.index.candidates(node):
            return False
        blind = troubled and node.name not in course.cleared
        evidence = self.evidence.get(node.name, {})
        if course.outline.spare is not None and not self._may_be_the_one(at):
            return False
        cut = bool(evidence) and not course.index.views[next(iter(evidence))].fills(node)
        return (self._peaks_at(at) or (blind and not cut)) and self._commit(self._choose(node, blind))

    def _choose(self, node: Node, blind: bool) -> dict[str, Pair]:
        self._examined.add(node.name)
        chosen = self.chooser.choose(node, self.evidence[node.name], blind)
        firm = [stray.claims for pair in chosen.values() if (stray := pair.views[0].series[0]).firm]
        return chosen if all(not chosen.keys().isdisjoint(claims) for claims in firm) else {}

    def _commit(self, pairs: dict[str, Pair]) -> bool:
        """Pin inexact pairs. Returns whether the nodes after them must be computed again."""
        course = self._course
        for name, pair in pairs.items():
            course.add(name, pair)
            if name in self._computed:
                pair.error = pair.views[0].error(self._computed[name][0])
                if 2 * pair.error < WIDEST_TOLERANCE:  # rounding that the values did not show
                    course.tolerance = max(course.tolerance, 2 * pair.error)
        pinned = [name for name, pair in pairs.items() if pair.views[0].fills(course.graph[name])]
        if not pinned:
            return False
        first = course.graph.order[pinned[0]]
        course.values[pinned[0]] = course.pinned(course.nodes[first], self._computed[pinned[0]])
        for node in course.nodes[first + 1 : self._head]:
            del course.values[node.name]
            self._computed.pop(node.name, None)
            self._examined.discard(node.name)
        self._head = first + 1
        return True

    def _forget(self, end: int) -> None:
        course = self._course
        for name in list(course.values):
            if max(course.last_reader.get(name, 0), course.graph.order[name]) < end:
                del course.values[name]
                self._computed.pop(name, None)
