"""Works out which rows of which nodes must be computed, walking back until pinned values are reached."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from layerdiff.graph.node import Graph, Node
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import Rounding

_LARGEST_VALUE = 1 << 23  # over all lanes
_FEWEST_ROWS = 64  # weights are read again for each part

Changes = Mapping[str, Node]
"""Nodes that take the place of those with the same name."""


class Pin(Protocol):
    """Values that later nodes read in place of the computed ones."""

    @property
    def rows(self) -> Array: ...

    @property
    def complete(self) -> bool:
        """Whether those rows are known in full."""

    def pinned(self, rows: Array, keys: int, rounding: Rounding) -> tuple[Array, Array | None]:
        """Values `[lanes, rows, leading columns]` for some of its rows and, unless all do, which of them count."""


@dataclass(frozen=True)
class Fixed:
    """A pin that holds values worked out once."""

    rows: Array
    values: Array
    complete: bool = True

    def pinned(self, rows: Array, keys: int, rounding: Rounding) -> tuple[Array, None]:
        return self.values[None, np.searchsorted(self.rows, rows)], None


@dataclass(frozen=True)
class Step:
    node: Node
    computed: Array
    """The rows to compute."""
    needed: Array
    """The rows that later steps read."""
    expiring: tuple[str, ...]
    """The values that no later step reads."""
    spanned: tuple[str, ...] = ()
    """The values of which it reads earlier rows too."""

    def within(self, start: int, stop: int) -> "Step":
        computed, needed = (rows[(rows >= start) & (rows < stop)] for rows in (self.computed, self.needed))
        return replace(self, computed=computed, needed=needed)


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    keys: int
    causal: bool
    """Whether a row needs no keys after its own."""
    stream: int
    """The width of the first node."""

    def stages(self, lanes: int, columns: int | None) -> Iterator[tuple[list[Step], int | None]]:
        """Runs of steps, each with the number of rows to take at a time if its values are too large to hold whole."""
        if self.keys <= _FEWEST_ROWS:
            yield self.steps, None
            return
        stage: list[Step] = []
        large: set[str] = set()  # the stage's large values that are still in use
        widest = 0
        for step in self.steps:
            if stage and (not large or any(each.node.name in step.spanned for each in stage)):
                yield stage, _rows_at_a_time(lanes, widest)
                stage, large, widest = [], set(), 0
            stage.append(step)
            node = step.node
            width = node.width or node.heads * self.keys
            if node.width and columns and not len(step.needed):
                width = min(width, columns)
            rows = max(len(step.computed), len(step.needed))
            # The residual stream is held whole in any case, and would never let a stage end.
            if (width > 2 * self.stream or not node.width) and rows > (_rows_at_a_time(lanes, width) or rows):
                widest = max(widest, width)
                if len(step.needed):
                    large.add(node.name)
            large.difference_update(step.expiring)
        yield stage, _rows_at_a_time(lanes, widest)


def _rows_at_a_time(lanes: int, width: int) -> int | None:
    return max(_LARGEST_VALUE // (lanes * width), _FEWEST_ROWS) if width else None


def make_plan(
    graph: Graph, run: Run, wanted: Mapping[str, Array], pins: Mapping[str, Pin], variants: Sequence[Changes] = ()
) -> Plan:
    """The steps that give the `wanted` rows of nodes in `graph`, and in each of its `variants`."""
    versions: dict[str, dict[tuple[tuple[str, ...], tuple[int, ...]], None]] = {}
    changed = [node for changes in variants for node in changes.values()]
    for node in changed:
        versions.setdefault(node.name, {})[node.inputs, node.operation.spanning] = None
    last = max(int(rows[-1]) for rows in wanted.values())
    looks_ahead = any(node.operation.looks_ahead for node in (*graph, *changed))
    whole_rows = any(not graph[name].width for name in (*wanted, *pins))
    keys = len(run) if whole_rows else int(run.call_stop[last]) if looks_ahead else last + 1

    needs: dict[str, Array] = {}
    steps = []
    for node in reversed(graph.nodes.values()):
        if node.name not in needs and node.name not in wanted:
            continue
        needed = needs.get(node.name, np.zeros(len(run), bool))
        computed = needed.copy()
        pin = pins.get(node.name)
        if pin is not None and needed.any() and pin.complete:
            computed[pin.rows] = False
        if node.name in wanted:
            computed[wanted[node.name]] = True
        expiring, spanned = [], []
        if computed.any():
            for inputs, spanning in [(node.inputs, node.operation.spanning), *versions.get(node.name, ())]:
                for index, source in enumerate(inputs):
                    if source not in needs:
                        needs[source] = np.zeros(len(run), bool)
                        expiring.append(source)
                    if index in spanning:
                        spanned.append(source)
                    needs[source] |= run.positions < keys if index in spanning else computed
        steps.append(Step(node, np.flatnonzero(computed), np.flatnonzero(needed), tuple(expiring), tuple(spanned)))
    return Plan(steps[::-1], keys, not looks_ahead and not whole_rows, next(iter(graph)).width)
