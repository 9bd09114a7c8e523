"""Replays captured nodes from the captured values before them, and judges them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerdiff.analysis.judge import Comparison, Yardstick, compare, make_yardstick, row_scale, sample_variance
from layerdiff.analysis.observation import Observation
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.node import Graph
from layerdiff.graph.plan import Changes, make_plan
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.numerics.precision import Precision
from layerdiff.numerics.rounding import Noise
from layerdiff.weights.store import Store

QUICK_SAMPLES = 2
CAREFUL_SAMPLES = 12
_CLEAR_EXCESS = 20.0  # two draws cannot understate the noise of a row by this much
_LANE_BUDGET = 1 << 27  # values of one node, over all lanes


@dataclass(frozen=True)
class Replay:
    """A graph, pinned to an engine's values, with the rounding that the engine is allowed."""

    graph: Graph
    store: Store
    run: Run
    observed: Mapping[str, Observation]
    precision: Precision

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.graph, self.store, self.run, self.observed)

    def edited(self, changes: Changes) -> "Replay":
        return replace(self, graph=self.graph.edited(changes))

    def region(self, name: str) -> list[str]:
        """The nodes that are computed to replay a captured node, in order, itself last."""
        plan = make_plan(self.graph, self.run, {name: self.observed[name].rows}, self.observed)
        return [step.node.name for step in plan.steps if len(step.computed)]

    def affected(self, changed: Iterable[str], *, from_before: bool = False) -> list[str]:
        """The captured nodes whose regions hold a `changed` node; with `from_before`, one other than themselves."""
        changed, result = set(changed), []
        reached: dict[str, Array] = {}  # the rows of each value that a change reaches and no pin restores
        for node in self.graph:
            if node.name not in changed and reached.keys().isdisjoint(node.inputs):
                continue
            rows = np.zeros(len(self.run), bool)
            for index, source in enumerate(node.inputs):
                if source in reached:
                    rows |= (
                        np.maximum.accumulate(reached[source]) if index in node.operation.spanning else reached[source]
                    )
            inherited, rows = rows, rows | (node.name in changed)
            if observation := self.observed.get(node.name):
                if (inherited if from_before else rows)[observation.rows].any():
                    result.append(node.name)
                if observation.complete:
                    rows[observation.rows] = False
            if rows.any():
                reached[node.name] = rows
        return result

    def frontier(self, changed: Iterable[str]) -> list[str]:
        """The first captured nodes at or after the `changed` ones."""
        changed, hidden, result = set(changed), set[str](), []
        for node in self.graph:
            if node.name in changed or not hidden.isdisjoint(node.inputs):
                if node.name in self.observed:
                    result.append(node.name)
                else:
                    hidden.add(node.name)
        return result

    def judge(self, names: Iterable[str], done: Callable[[str], None] = lambda name: None) -> dict[str, Comparison]:
        """Compare nodes with their replay. Any doubtful failure is measured again with many more draws."""
        results = {}
        for name, comparison in self._compare(set(names), QUICK_SAMPLES):
            results[name] = comparison
            done(name)
        doubtful = {name for name, each in results.items() if 1 < each.excess < _CLEAR_EXCESS}
        return results | dict(self._compare(doubtful, CAREFUL_SAMPLES))

    def yardsticks(
        self, wanted: Mapping[str, Array], samples: int, columns: int | None = None
    ) -> Iterator[tuple[str, Yardstick]]:
        """The exact value and the noise of some captured rows of nodes."""
        if not wanted:
            return
        widest = max(len(rows) * (columns or self.observed[name].columns) for name, rows in wanted.items())
        at_once = int(np.clip(_LANE_BUDGET // widest, min(QUICK_SAMPLES, samples), samples))
        passes = -(-samples // at_once)
        sums: dict[str, Array] = {}
        for index in range(passes):
            noise = Noise(self.precision, at_once, seed=samples * 100 + index)
            for name, lanes in self.evaluator.values(wanted, noise, columns):
                observation = self.observed[name]
                judged = observation.judged(wanted[name])
                with np.errstate(all="ignore"):
                    lanes = lanes[..., : observation.columns]
                    scale = row_scale(lanes[0])
                    variance = sample_variance(lanes, scale, lanes_in_all=at_once * passes)
                    sums[name] = variance + sums[name] if index else variance
                    storage = noise.storage_error(observation.format, observation.step)
                    last = index == passes - 1
                    yardstick = make_yardstick(lanes[0], sums.pop(name), scale, storage, judged) if last else None
                if yardstick:
                    yield name, yardstick

    def _compare(self, names: Collection[str], samples: int) -> Iterator[tuple[str, Comparison]]:
        wanted = {name: self.observed[name].rows for name in sorted(names, key=self.graph.order.__getitem__)}
        yardsticks = self.yardsticks(wanted, samples)
        previous: Observation | None = None
        for name in wanted:
            # Read once: for its format, for the comparison, and as a pin for the next node.
            observation = self.observed[name]
            observation.hold(values := observation.load())
            _, yardstick = next(yardsticks)
            if previous:
                previous.hold(None)
            previous = observation
            with np.errstate(all="ignore"):
                comparison = compare(values, yardstick, self._judged(name, values, yardstick.expected))
            yield name, comparison
        if previous:
            previous.hold(None)

    def _judged(self, name: str, values: Array, expected: Array) -> Array | None:
        """Leave out what NaN or infinity in the operation's inputs makes meaningless."""
        observation = self.observed[name]
        judged = observation.judged(observation.rows)
        if np.isfinite(values.sum() + expected.sum()) or self._clean_inputs(name):
            return judged
        usable = np.isfinite(expected) & np.isfinite(values)
        both: Array = usable if judged is None else usable & judged
        return both

    def _clean_inputs(self, name: str) -> bool:
        sources = {source for member in self.region(name) for source in self.graph[member].inputs}
        for source in sources & self.observed.keys():
            observation = self.observed[source]
            values, judged = observation.load(), observation.judged(observation.rows)
            if not np.isfinite(values if judged is None else values[judged]).all():
                return False
        return True
