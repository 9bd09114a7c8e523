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

Part = tuple[str, Array, Array]
"""A node's name, some of its rows, and their values."""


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
        return self._joined(wanted, self._sweep(wanted, rounding, (), columns))

    def parts(self, wanted: Mapping[str, Array], rounding: Rounding = EXACT) -> Iterator[Part]:
        """As `values`, but on any GPU still, and a large result comes a few rows at a time, never whole."""
        return self._sweep(wanted, rounding, (), None)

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
        for name, values in self._joined(wanted, self._sweep(wanted, EXACT, variants, columns)):
            yield name, np.broadcast_to(values, (len(variants), *values.shape[1:]))

    def _joined(self, wanted: Mapping[str, Array], parts: Iterator[Part]) -> Iterator[tuple[str, Array]]:
        waiting = sorted(wanted, key=self.graph.order.__getitem__, reverse=True)
        pieces: dict[str, list[Array]] = {}
        for name, _, values in parts:
            pieces.setdefault(name, []).append(values)
            while waiting and sum(each.shape[1] for each in pieces.get(waiting[-1], ())) == len(wanted[waiting[-1]]):
                yield waiting[-1], np.asarray(_join_rows(pieces.pop(waiting.pop())))

    def _sweep(
        self, wanted: Mapping[str, Array], rounding: Rounding, variants: Sequence[Changes], columns: int | None
    ) -> Iterator[Part]:
        if not wanted:
            return
        plan = make_plan(self.graph, self.run, wanted, self.pins, variants)
        store, rounding = self.store.for_sweep(rounding)
        changed: dict[str, dict[int, Node]] = {}
        for index, changes in enumerate(variants):
            for name, node in changes.items():
                changed.setdefault(name, {})[index] = node

        def take(
            steps: Sequence[Step], asked: Mapping[str, Array], live: dict[str, _Value], keys: int
        ) -> Iterator[Part]:
            for step in steps:
                name, value = step.node.name, None
                limit = None if len(step.needed) or not step.node.width else columns
                if len(step.computed):
                    context = Context(store, self.run, rounding, step.computed, keys, limit)
                    value = _compute(step.node, changed.get(name, {}), len(variants), context, live)
                for source in step.expiring:
                    live.pop(source, None)
                if value and len(rows := asked.get(name, step.computed[:0])):
                    data = _take_rows(value.data, value.rows, rows)[..., : columns if step.node.width else None]
                    yield name, rows, data if value.lanes is None else data[value.lanes]
                if len(step.needed):
                    with np.errstate(all="ignore"):
                        value = _hand_on(step, value, self.pins.get(name), keys, rounding)
                    live[name] = _Value(value.rows, self.store.place(value.data), value.lanes)

        live: dict[str, _Value] = {}
        for steps, size in plan.stages(max(len(variants), rounding.samples + 1), columns):
            if size is None:
                yield from take(steps, wanted, live, plan.keys)
                continue
            expiring = {source for step in steps for source in step.expiring}
            lasting = [step.node for step in steps if len(step.needed) and step.node.name not in expiring]
            causal = plan.causal and all(node.width for node in lasting)
            results = []
            for start in range(0, plan.keys, size):
                stop, names = start + size, wanted.keys() & {step.node.name for step in steps}
                asked = {name: wanted[name][(wanted[name] >= start) & (wanted[name] < stop)] for name in names}
                results.append(dict(live))
                keys = min(stop, plan.keys) if causal else plan.keys
                yield from take([step.within(start, stop) for step in steps], asked, results[-1], keys)
            live = {name: value for name, value in live.items() if name not in expiring}
            live |= {node.name: _join([each[node.name] for each in results if node.name in each]) for node in lasting}


def _join_rows(parts: Sequence[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    lanes = max(map(len, parts))
    return np.concatenate([np.broadcast_to(part, (lanes, *part.shape[1:])) for part in parts], axis=1)


def _join(parts: Sequence[_Value]) -> _Value:
    data = _join_rows([part.data if part.lanes is None else part.data[part.lanes] for part in parts])
    shared = all(part.lanes is None for part in parts)
    return _Value(np.concatenate([part.rows for part in parts]), data, None if shared else np.arange(len(data)))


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
        lanes[members] = total + inverse % len(parts[-1])  # one lane, if it ignores the inputs that differ
        total += len(parts[-1])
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
    merged = np.empty((max(len(data), len(pinned)), len(held), data.shape[-1]), np.float32, like=data)
    merged[:, np.searchsorted(held, value.rows)] = data
    place = np.s_[:, np.searchsorted(held, rows), : pinned.shape[-1]]
    merged[place] = pinned if known is None or pin.complete else np.where(known, pinned, merged[place])
    return _Value(held, merged, value.lanes)
