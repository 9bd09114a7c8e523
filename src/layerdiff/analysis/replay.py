"""Replays captured nodes from the captured values before them, and judges them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerdiff.analysis.judge import (
    Comparison,
    Tally,
    Yardstick,
    add_tallies,
    compare,
    make_yardstick,
    tally,
)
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
_CLEAR_EXCESS = 20.0  # two draws cannot understate the noise of a row by this much, nor one by its square
_MANY_TOKENS = 128  # from here on the arithmetic is most of a check, and so many rows pool well from one draw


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
        """Compare nodes with their replay. Any doubtful failure is measured again with more draws."""
        results, samples = {}, 1 if len(self.run) >= _MANY_TOKENS else QUICK_SAMPLES
        for name, comparison in self._compare(set(names), samples):
            results[name] = comparison
            done(name)
        if samples == 1:
            unsure = {name for name, each in results.items() if 1 < each.excess < _CLEAR_EXCESS**2}
            results |= self._compare(unsure, QUICK_SAMPLES)
        doubtful = {name for name, each in results.items() if 1 < each.excess < _CLEAR_EXCESS}
        results |= self._compare(doubtful, CAREFUL_SAMPLES)
        return {name: results[name] for name in sorted(results, key=self.graph.order.__getitem__)}

    def yardsticks(
        self, wanted: Mapping[str, Array], samples: int, columns: int | None = None
    ) -> Iterator[tuple[str, Yardstick]]:
        """The exact value and the noise of some captured rows of nodes."""
        noise = Noise(self.precision, samples, seed=samples * 100)
        for name, lanes in self.evaluator.values(wanted, noise, columns):
            yield name, _yardstick(self.observed[name], wanted[name], lanes, noise)

    def draws(self, name: str, rows: Array, samples: int, columns: int | None) -> tuple[Array, Yardstick]:
        """A captured node's values in each draw, `[samples, rows, columns]`, and their yardstick."""
        noise, observation = Noise(self.precision, samples), self.observed[name]
        ((_, lanes),) = self.evaluator.values({name: rows}, noise, columns)
        lanes = noise.at("output", lanes[..., : observation.columns])
        return lanes[1:], _yardstick(observation, rows, lanes, noise)

    def _compare(self, names: Collection[str], samples: int) -> Iterator[tuple[str, Comparison]]:
        noise = Noise(self.precision, samples, seed=samples * 100)
        tallies: dict[str, Tally] = {}
        finished: Observation | None = None
        for name, rows, lanes in self.evaluator.parts({name: self.observed[name].rows for name in names}, noise):
            if finished:
                finished.release()
            observation, finished = self.observed[name], None
            # Read once: for its format, to compare, and as a pin for the next node.
            values = self.store.place(observation.hold(rows))
            yardstick = _yardstick(observation, rows, lanes, noise)
            with np.errstate(all="ignore"):
                part = tally(values, yardstick, self._judged(name, rows, values, yardstick.expected))
                tallies[name] = add_tallies(tallies[name], part) if name in tallies else part
                if rows[-1] < observation.rows[-1]:
                    continue
                finished, comparison = observation, compare(tallies.pop(name), self._direct_tokens(observation))
            yield name, comparison
        if finished:
            finished.release()

    def _direct_tokens(self, observation: Observation) -> int:
        """The number of distinct tokens in a node whose inputs were all captured; else 0."""
        sources = (self.observed.get(name) for name in self.graph[observation.node.name].inputs)
        direct = all(each and each.covers(observation.rows) for each in sources)
        return len(set(self.run.tokens[observation.rows].tolist())) * direct

    def _judged(self, name: str, rows: Array, values: Array, expected: Array) -> Array | None:
        """Leave out what NaN or infinity in the operation's inputs makes meaningless."""
        judged = self.observed[name].judged(rows)
        if np.isfinite(values.sum() + expected.sum()) or self._clean_inputs(name):
            return judged
        usable = np.isfinite(expected) & np.isfinite(values)
        both: Array = usable if judged is None else usable & judged
        return both

    def _clean_inputs(self, name: str) -> bool:
        sources = {source for member in self.region(name) for source in self.graph[member].inputs}
        return all(self.observed[source].finite for source in sources & self.observed.keys())


def _yardstick(observation: Observation, rows: Array, lanes: Array, noise: Noise) -> Yardstick:
    with np.errstate(all="ignore"):
        storage = noise.storage_error(observation.format, observation.step)
        return make_yardstick(lanes[..., : observation.columns], storage, observation.judged(rows))
