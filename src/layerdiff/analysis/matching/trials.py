"""Tests a pairing by the nodes after it. A tensor is a node's if the engine's later values were computed from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.analysis.matching.course import RELATED, Course
from layerdiff.analysis.matching.index import EARLY_ROWS
from layerdiff.analysis.matching.views import View
from layerdiff.graph.node import Node
from layerdiff.numerics.formats import Array

FAVOUR = 0.5
"""The evidence that a name, a pattern or a likely role is worth."""
_DECISIVE = 0.7  # in evidence: half or twice the error
_NODES_INTO_NEXT_LAYER = 4

Option = tuple[View, ...]
"""A view for each of the nodes that are tried."""


@dataclass
class Outcomes:
    """Each field has a value for each option."""

    strength: Array
    """The evidence for the later tensor that tells most, if the option is pinned."""
    gain: Array
    """By how much that is more than with nothing pinned."""
    confirmed: Array
    """A later tensor is exact only with the option, by way of weights or other tensors that belong to this place."""
    exact: Array
    """Such a tensor is exact with the option, and as near as without it."""
    refuted: Array
    """A later tensor is exact only without it."""
    later: Array
    """The best evidence for the option's own tensor at a later node, where no other tensor has more."""


def rows_for(course: Course, node: Node, view: View) -> int:
    """The number of leading rows that a trial needs."""
    if not any(each.operation.spanning for each in course.nodes[course.graph.order[node.name] :][:64]):
        return course.stop  # past the last attention, many engines keep only the last row
    last = int(view.rows[:EARLY_ROWS][-1] if view.rows[0] == 0 else view.rows[0])
    # With a faulty mask, a token sees all the keys of its call.
    return min(last + 1 if node.width else int(course.run.call_stop[last]), course.stop)


class Trial:
    """Runs on from the tried nodes, with a lane for each option and lane 0 for none."""

    def __init__(self, course: Course, nodes: Sequence[Node], options: Sequence[Option]) -> None:
        self._course, self._nodes, self._options = course, nodes, options
        self._stop = max(rows_for(course, nodes[0], option[0]) for option in options)
        self._own = np.zeros((len(options), len(course.index.views)), bool)
        for own, option in zip(self._own, options, strict=True):
            own[[number for view in option for number in course.index.rivals(view)]] = True
        self._best = np.zeros(len(options))
        count = len(options)
        numbers, flags = np.zeros((3, count)), np.zeros((3, count), bool)
        self._outcomes = Outcomes(numbers[0], numbers[1], flags[0], flags[1], flags[2], numbers[2])

    def run(self, far: bool) -> Outcomes:
        """Look to the end of the layer or, if `far`, until a later tensor tells something."""
        course, outcomes = self._course, self._outcomes
        tried = {node.name: turn for turn, node in enumerate(self._nodes)}
        first, last = course.graph.order[self._nodes[0].name], course.graph.order[self._nodes[-1].name]
        near = course.next_end(last) if last + 1 == course.ends[last] else course.ends[last] + _NODES_INTO_NEXT_LAYER
        local: dict[str, Array] = {}
        reached: dict[str, set[int]] = {}  # the tried nodes that each value depends on
        anchored: set[str] = set()
        for at in range(first, len(course.nodes) if far else min(near, len(course.nodes))):
            node = course.nodes[at]
            sources = set[int]().union(*(reached.get(source, ()) for source in node.inputs))
            if sources or node.name not in course.values:
                inputs = [local[each] if each in local else course.leading(each, self._stop) for each in node.inputs]
                values = course.compute(node, inputs)[:, : self._stop]
                # RoPE or a softmax joins the tensors of any layer just as well.
                if node.operation.weights() or any(each in anchored or each not in reached for each in node.inputs):
                    anchored.update([node.name] * bool(sources))
                if len(sources) == len(tried) and not node.operation.copies:
                    self._hear(node, values, node.name in anchored)
                local[node.name] = course.pinned(node, values)
                if len(local[node.name]) > 1:
                    reached[node.name] = sources
            if node.name in tried:
                values = local[node.name] if node.name in local else course.leading(node.name, self._stop)
                local[node.name] = self._with_options(values, tried[node.name])
                reached[node.name] = sources | {tried[node.name]}
            for source in node.inputs:
                if course.last_reader[source] == at:
                    local.pop(source, None)
                    reached.pop(source, None)
            told = at + 1 == course.ends[at] > course.ends[last] and self._best.max() >= RELATED
            if at >= last and (
                not reached or told or outcomes.confirmed.any() or (outcomes.refuted | outcomes.exact).all()
            ):
                break
        return outcomes

    def _with_options(self, values: Array, turn: int) -> Array:
        lanes = np.broadcast_to(values, (len(self._options) + 1, *values.shape[1:])).copy()
        filled: dict[View, Array] = {}
        for lane, option in zip(lanes[1:], self._options, strict=True):
            if option[turn] in filled:
                lane[:] = filled[option[turn]]
            else:
                option[turn].overlay(filled.setdefault(option[turn], lane))
        return lanes

    def _hear(self, node: Node, values: Array, anchored: bool) -> None:
        """Take in what the tensors that fit a later node say about each option."""
        course, outcomes = self._course, self._outcomes
        pair = course.pairs.get(node.name)
        fits = course.compare(pair.views[0], values) if pair else course.index.compare(node, values, course.floor)
        if fits is None or not len(fits.views):
            return
        own = np.zeros((len(self._options), 1), bool) if pair else self._own[:, fits.views]
        plain = fits.evidence[0]
        leads = own & (plain >= max(plain.max(), RELATED))
        outcomes.later = np.maximum(outcomes.later, leads.any(axis=1) * (plain.max() + FAVOUR * course.favour(node)))

        told = np.where(own, -1, np.maximum(fits.evidence[1:], plain))
        witness, lanes = told.argmax(axis=1), np.arange(1, len(values))
        heard = (told.max(axis=1) > self._best) & ~outcomes.refuted
        strength = fits.evidence[lanes, witness]
        gain = strength - plain[witness]
        self._best[heard] = told.max(axis=1)[heard]
        outcomes.strength[heard], outcomes.gain[heard] = strength[heard], gain[heard]
        valid = (told.max(axis=1) >= RELATED) & ~outcomes.refuted
        exact = valid & (anchored or pair is not None) & (fits.early[lanes, witness] < course.tolerance)
        confirmed = exact & (gain > _DECISIVE)
        outcomes.exact |= exact & (gain > -_DECISIVE)
        outcomes.strength[confirmed] = strength[confirmed]
        outcomes.confirmed |= confirmed
        outcomes.refuted |= valid & (gain < -_DECISIVE) & (fits.early[0, witness] < course.tolerance)
