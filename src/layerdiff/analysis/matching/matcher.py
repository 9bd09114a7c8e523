"""Pairs tensors with nodes from their shapes, order and values. See docs/matching.md."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from layerdiff.analysis.matching.course import Course, Pair
from layerdiff.analysis.matching.index import Index
from layerdiff.analysis.matching.layouts import Layout, Layouts
from layerdiff.analysis.matching.leftovers import Leftover, explain_leftovers
from layerdiff.analysis.matching.long_rows import without_score_matrices
from layerdiff.analysis.matching.lookalikes import Lookalikes, is_distribution
from layerdiff.analysis.matching.pattern import predict
from layerdiff.analysis.matching.placements import Placement
from layerdiff.analysis.matching.series import Stray
from layerdiff.analysis.matching.trust import corroborate, only_output
from layerdiff.analysis.matching.views import View, list_views
from layerdiff.analysis.matching.walk import Walk
from layerdiff.analysis.observation import Observation
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.trace.trace import Record

_ENOUGH_ROWS = 128
_KEPT_WEIGHTS = 1 << 30  # bytes, once a pairing needs trials


@dataclass
class Matching:
    pairs: dict[str, Pair] = field(default_factory=dict)
    left: dict[Stray, Leftover] = field(default_factory=dict)
    followed: set[str] = field(default_factory=set)
    """The nodes from which a later tensor follows exactly."""


def match(model: Model, run: Run, strays: Sequence[Stray], held: Mapping[str, tuple[Observation, int]]) -> Matching:
    """Find nodes for the `strays`. `held` has the nodes that are bound already, each with its place in the trace."""
    with np.errstate(all="ignore"), ExitStack() as stack:  # overflow and NaN are results here, not accidents
        keep_weights = cache(lambda: stack.enter_context(model.store.keeping(_KEPT_WEIGHTS)))
        return _Matcher(model, run, strays, held, keep_weights).run()


class _Matcher:
    def __init__(
        self,
        model: Model,
        run: Run,
        strays: Sequence[Stray],
        held: Mapping[str, tuple[Observation, int]],
        keep_weights: Callable[[], object],
    ) -> None:
        self._keep_weights = keep_weights
        self._model, self._run, self._strays, self._held = model, run, strays, held
        self._lookalikes = Lookalikes(model.store)
        self._output = output = list(model.graph)[-1]
        views = list_views([each for each in strays if "float" in each.record.type], Layouts(model.graph, run), run)
        wide = (view for view in views if view.fills(output) and not view.layout.oddness and not view.series[0].firm)
        self._distributions = {stray for view in wide if is_distribution(view) for stray in view.series}
        forms = {(node.width, node.heads): node for node in model.graph if node.name not in held}.values()
        useful = {layout for layout in {view.layout for view in views} if any(map(layout.fits, forms))}
        self._views = [view for view in views if view.layout in useful and view.series[0] not in self._distributions]
        self._stop = self._rows_needed()
        named = (model.graph[name] for name in (*held, *(claim for stray in strays for claim in stray.claims)))
        widths = [node.width for node in named] + [view.layout.width for view in self._views]
        if self._stop > _ENOUGH_ROWS and all(widths):
            self._model = replace(model, graph=without_score_matrices(model.graph))

    def run(self) -> Matching:
        index = Index(self._views, self._model.graph, self._stop)
        pairs = {name: Pair([_view_of(*each, self._stop)], "name") for name, each in self._held.items()}
        if lone := self._lone_output():
            pairs[self._output.name] = Pair([lone], "shape")
        course, walk = self._walk(index, pairs, {}, thorough=False)
        self._add_by_name_or_shape(course, walk)
        predicted = predict(course)
        left = self._leftovers(course, walk, predicted)
        if self._deserves_second_walk(course, predicted, left):
            evidence, pairs = walk.evidence, self._kept(course, predicted)
            for name in list(course.pairs):
                course.remove(name)
            course, walk = self._walk(index, pairs, predicted, thorough=True)
            self._add_by_name_or_shape(course, walk)
            predicted = predict(course)
            walk.evidence = evidence | {name: each for name, each in walk.evidence.items() if each}
            left = self._leftovers(course, walk, predicted)
        corroborate(course, predicted)
        found = {name: pair for name, pair in course.pairs.items() if name not in self._held}
        return Matching(found, left, course.cleared)

    def _rows_needed(self) -> int:
        """The first tokens are enough, unless some tensor holds only later ones."""
        first: dict[Stray, tuple[int, int]] = {}
        for view in self._views:
            if not view.fills(self._output):
                key = view.layout.oddness, int(view.rows[0])
                first[view.series[0]] = min(first.get(view.series[0], key), key)
        wide = {view.series[0] for view in self._views if view.fills(self._output) and not view.layout.oddness}
        needed = (row + 1 for stray, (_, row) in first.items() if stray not in wide)
        return min(len(self._run), max(_ENOUGH_ROWS, max(needed, default=0)))

    def _lone_output(self) -> View | None:
        """Logits alone, in one possible layout, need no forward pass."""
        fitting = [view for view in self._views if view.fills(self._output) and not view.layout.fused]
        if len(fitting) != 1 or len(fitting[0].series) < len({view.series[0] for view in self._views}):
            return None
        return None if self._output.name in self._held else only_output(self._model.graph, fitting, self._lookalikes)

    def _claimed(self, index: Index) -> dict[str, list[int]]:
        """The views that fit the nodes that their names stand for."""
        claimed: dict[str, list[int]] = defaultdict(list)
        for stray in self._strays:
            for name in stray.claims:
                node = self._model.graph[name]
                for number in index.of_stray.get(stray, ()):
                    view = index.views[number]
                    plain = view.fills(node) and not view.layout.oddness
                    if view.series[0] is stray and view.order is None and view.layout.fits(node):
                        claimed[name] += [number] * (plain or stray.firm)
        return {name: numbers for name, numbers in claimed.items() if numbers}

    def _walk(
        self, index: Index, pairs: Mapping[str, Pair], predicted: dict[int, str], thorough: bool
    ) -> tuple[Course, Walk]:
        course = Course(self._model, self._run, index, self._stop, self._keep_weights)
        for name, pair in pairs.items():
            course.add(name, pair)
        for name in (name for name, pair in pairs.items() if pair.exact):
            course.clear(course.graph[name])
        walk = Walk(course, self._claimed(index), predicted, thorough)
        if index.free.any():
            walk.run()
        return course, walk

    def _add_by_name_or_shape(self, course: Course, walk: Walk) -> None:
        index, output = course.index, self._output.name
        for name, numbers in self._claimed(index).items():
            views = [index.views[number] for number in numbers if index.free[number]]
            views = [view for view in views if view.series[0].firm or view not in walk.chooser.refuted]
            if name not in course.pairs and views:
                course.add(name, Pair([min(views, key=lambda view: view.layout.oddness)], "name"))
        if output not in course.pairs:
            taken = {stray for pair in course.pairs.values() for view in pair.views for stray in view.series}
            free = [view for view in self._views if taken.isdisjoint(view.series)]
            if found := only_output(course.graph, free, self._lookalikes):
                course.add(output, Pair([found], "shape"))

    def _leftovers(self, course: Course, walk: Walk, predicted: dict[int, str]) -> dict[Stray, Leftover]:
        left = explain_leftovers(course, self._strays, walk.evidence, predicted, walk.chooser.refuted, self._lookalikes)
        return left | dict.fromkeys(self._distributions, Leftover("it holds probabilities, not logits", "harmless"))

    def _deserves_second_walk(self, course: Course, predicted: dict[int, str], left: dict[Stray, Leftover]) -> bool:
        if any(name not in course.pairs for name in predicted.values()):
            return True
        faulty = any(not pair.exact and pair.basis != "name" for pair in course.pairs.values())
        index = course.index
        open_ended = {each.standing for stray, each in left.items() if set(index.of_stray.get(stray, ())) - index.void}
        return "suspect" in open_ended or (faulty and "unknown" in open_ended)

    @staticmethod
    def _kept(course: Course, predicted: dict[int, str]) -> dict[str, Pair]:
        """The pairs that the pattern has nothing to add to, and nothing against."""
        places = {course.index.views[number].series: name for number, name in predicted.items()}

        def is_kept(name: str, pair: Pair) -> bool:
            other = places.get(pair.views[0].series, name)
            contradicted = other not in course.pairs and not pair.views[0].layout.fused
            return not contradicted and (pair.basis != "resemblance" or name not in places.values())

        return {name: pair for name, pair in course.pairs.items() if is_kept(name, pair)}


def _view_of(observation: Observation, place: int, stop: int) -> View:
    rows, heads = observation.rows[: max(np.searchsorted(observation.rows, stop), 1)], observation.node.heads
    width = observation.columns if observation.node.width else 0
    shape = (len(rows), width) if width else (len(rows), heads, observation.columns // heads)
    record = Record(observation.label, observation.type, shape, lambda: observation.select(rows).reshape(shape))
    return View((Stray(record, place),), Layout((shape,), tuple(range(len(shape))), Placement((0,), (rows,)), width))
