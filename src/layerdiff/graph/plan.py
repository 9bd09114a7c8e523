"""Works out which rows of which nodes must be computed, walking back until pinned values are reached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from layerdiff.graph.node import Graph, Node
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import Rounding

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
class Step:
    node: Node
    computed: Array
    """The rows to compute."""
    needed: Array
    """The rows that later steps read."""
    expiring: tuple[str, ...]
    """The values that no later step reads."""


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    keys: int


def make_plan(
    graph: Graph, run: Run, wanted: Mapping[str, Array], pins: Mapping[str, Pin], variants: Sequence[Changes] = ()
) -> Plan:
    """The steps that give the `wanted` rows of nodes in `graph`, and in each of its `variants`."""
    versions: dict[str, dict[tuple[tuple[str, ...], tuple[int, ...]], None]] = {}
    changed = [node for changes in variants for node in changes.values()]
    for node in changed:
        versions.setdefault(node.name, {})[node.inputs, node.operation.spanning] = None
    last = max(int(rows[-1]) for rows in wanted.values())
    keys = last + 1
    if any(node.operation.looks_ahead for node in (*graph, *changed)):
        keys = int(run.call_stop[last])
    if any(not graph[name].width for name in (*wanted, *pins)):
        keys = len(run)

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
        expiring = []
        if computed.any():
            for inputs, spanning in [(node.inputs, node.operation.spanning), *versions.get(node.name, ())]:
                for index, source in enumerate(inputs):
                    if source not in needs:
                        needs[source] = np.zeros(len(run), bool)
                        expiring.append(source)
                    needs[source] |= run.positions < keys if index in spanning else computed
        steps.append(Step(node, np.flatnonzero(computed), np.flatnonzero(needed), tuple(expiring)))
    return Plan(steps[::-1], keys)
