"""Runs a graph, or many variants of it at once, on pinned values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerdiff.graph.attention import Cache
from layerdiff.graph.node import Context, Graph, Node
from layerdiff.graph.operations import Linear
from layerdiff.graph.plan import Changes, Pin, Step, make_plan
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import EXACT, Rounding
from layerdiff.weights.store import Store


@dataclass(frozen=True)
class _Value:
    rows: Array
    data: Array
    lanes: Array | None
    """The lane of `data` for each variant; None where all variants share all of `data`."""


@dataclass(frozen=True)
class Evaluator:
    """Each result is what the node computes from its inputs; only the nodes after it see its pin."""

    graph: Graph
    store: Store
    run: Run
    pins: Mapping[str, Pin] = field(default_factory=dict)

    def values(
        self, wanted: Mapping[str, Array], rounding: Rounding = EXACT, columns: int | None = None
    ) -> Iterator[tuple[str, Array]]:
        """Yield `[lanes, rows, width]` for the `wanted` rows of nodes, in order, before their own rounding."""
        return self._sweep(wanted, rounding, (), columns)

    def as_read(self, wanted: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Yield `[rows, width]` as later nodes read it: pinned where there is a pin, computed elsewhere."""
        readers = {f"{name} as read": replace(self.graph[name], operation=Cache(), inputs=(name,)) for name in wanted}
        graph = Graph([*self.graph, *(replace(node, name=name) for name, node in readers.items())])
        for name, values in replace(self, graph=graph).values(dict(zip(readers, wanted.values(), strict=True))):
            yield readers[name].name, values[0]

    def variants(
        self, wanted: Mapping[str, Array], variants: Sequence[Changes], columns: int | None = None
    ) -> Iterator[tuple[str, Array]]:
        """Yield `[variants, rows, width]`. Variants share each weight's reading, and all work before they differ."""
        for name, values in self._sweep(wanted, EXACT, variants, columns):
            yield name, np.broadcast_to(values, (len(variants), *values.shape[1:]))

    def _sweep(
        self, wanted: Mapping[str, Array], rounding: Rounding, variants: Sequence[Changes], columns: int | None
    ) -> Iterator[tuple[str, Array]]:
        if not wanted:
            return
        plan = make_plan(self.graph, self.run, wanted, self.pins, variants)
        changed: dict[str, dict[int, Node]] = {}
        for index, changes in enumerate(variants):
            for name, node in changes.items():
                changed.setdefault(name, {})[index] = node
        live: dict[str, _Value] = {}
        for step in plan.steps:
            name, value = step.node.name, None
            limit = None if len(step.needed) or not step.node.width else columns
            if len(step.computed):
                context = Context(self.store, self.run, rounding, step.computed, plan.keys, limit)
                value = _compute(step.node, changed.get(name, {}), len(variants), context, live)
                for source in step.expiring:
                    del live[source]
                if name in wanted:
                    data = _take_rows(value.data, value.rows, wanted[name])[..., : columns if step.node.width else None]
                    yield name, data if value.lanes is None else data[value.lanes]
            if len(step.needed):
                with np.errstate(all="ignore"):
                    live[name] = _hand_on(step, value, self.pins.get(name), plan.keys, rounding)


def _take_rows(data: Array, held: Array, rows: Array) -> Array:
    return data if len(rows) == len(held) else data[:, np.searchsorted(held, rows)]


def _apply(node: Node, context: Context, live: Mapping[str, _Value], lanes: Sequence[Array | None]) -> Array:
    inputs = []
    for index, (source, chosen) in enumerate(zip(node.inputs, lanes, strict=True)):
        value = live[source]
        data = value.data if chosen is None else value.data[chosen]
        spans = index in node.operation.spanning
        inputs.append(data[:, : context.keys] if spans else _take_rows(data, value.rows, context.rows))
    limit = context.columns
    if limit and type(node.operation) is not Linear:  # what a fault wraps around a product may need all of it
        context = Context(context.store, context.run, context.rounding, context.rows, context.keys)
    with np.errstate(all="ignore"):  # overflow and NaN are results here, not accidents
        return node.operation.apply(context, *inputs)[..., :limit]


def _compute(
    node: Node, changed: Mapping[int, Node], count: int, context: Context, live: Mapping[str, _Value]
) -> _Value:
    if not changed and all(live[source].lanes is None for source in node.inputs):
        return _Value(context.rows, _apply(node, context, live, [None] * len(node.inputs)), None)
    unchanged = np.ones(count, bool)
    unchanged[list(changed)] = False
    groups = [(version, np.array([index])) for index, version in changed.items()]
    if unchanged.any():
        groups.insert(0, (node, np.flatnonzero(unchanged)))
    lanes, parts, total = np.empty(count, np.intp), [], 0
    for version, members in groups:
        sources = [live[source].lanes for source in version.inputs]
        if len(members) == 1:
            parts.append(_apply(version, context, live, [None if each is None else each[members] for each in sources]))
            lanes[members], total = total, total + 1
            continue
        # Variants that read the same lanes of every input are computed once.
        signature = np.zeros(len(members), np.int64)
        for source in sources:
            if source is not None:
                signature = signature * count + source[members]
        _, first, inverse = np.unique(signature, return_index=True, return_inverse=True)
        parts.append(
            _apply(version, context, live, [None if each is None else each[members[first]] for each in sources])
        )
        lanes[members] = total + inverse
        total += len(first)
    return _Value(context.rows, parts[0] if len(parts) == 1 else np.concatenate(parts), lanes if total > 1 else None)


def _hand_on(step: Step, value: _Value | None, pin: Pin | None, keys: int, rounding: Rounding) -> _Value:
    """What later nodes read: the computed value, rounded, with its pinned part in place."""
    needed = step.needed
    rows = (
        needed[:0] if pin is None else needed if np.array_equal(needed, pin.rows) else needed[np.isin(needed, pin.rows)]
    )
    if pin is not None and pin.complete and len(rows) == len(needed):
        return _Value(needed, pin.pinned(rows, keys, rounding)[0], None)
    assert value is not None
    data = value.data if step.node.operation.copies else rounding.at("output", value.data)
    if pin is None or not len(rows):
        return _Value(value.rows, data, value.lanes)
    pinned, known = pin.pinned(rows, keys, rounding)
    held = np.union1d(value.rows, rows)
    merged = np.empty((max(len(data), len(pinned)), len(held), data.shape[-1]), np.float32)
    merged[:, np.searchsorted(held, value.rows)] = data
    place = np.s_[:, np.searchsorted(held, rows), : pinned.shape[-1]]
    merged[place] = pinned if known is None or pin.complete else np.where(known, pinned, merged[place])
    return _Value(held, merged, value.lanes)
