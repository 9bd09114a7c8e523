"""Faults that need a batch: a sequence is affected by its padding, or by the sequences beside it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.faults.definition import Edit, Site, Variant, fault
from layerdiff.faults.edits import Wrapped, change
from layerdiff.faults.kinds.cache import read_past_from_last
from layerdiff.graph.attention import Cache, Mix, Scores, Softmax
from layerdiff.graph.batch import PADDING, BatchedRun, Lane
from layerdiff.graph.node import Context, Graph, Node, Operation
from layerdiff.graph.operations import Embed, true_positions
from layerdiff.graph.rope import Rope
from layerdiff.numerics.formats import Array

_NEEDS_MASK = "a query sees only earlier tokens of its own sequence"

Rows = Callable[[str], Array]
"""Gives rows `[count, width]` of a cache node that are not the sequence's own."""


@fault(
    "position.padding",
    (Rope, Embed),
    does="Positions count the slots of the batch, not the tokens of the sequence",
    needs="each token's position is the number of tokens before it in its own sequence",
    fix="derive positions from the attention mask (its running sum, less one), in prefill and decode alike",
)
def _padding_counted(site: Site[Rope | Embed]) -> Iterator[Variant]:
    run, operation = site.run, site.operation
    if not isinstance(run, BatchedRun) or not (isinstance(operation, Rope) or operation.position_table):
        return
    if (operation.positions(run) != run.slots).any():
        counted = "padding" if PADDING in run.lane.owners[: run.slots[-1]] else "the sequence packed before it"
        yield Variant(change(positions=lambda _: run.slots), f"{counted} is counted")
    if (operation.positions(run) != run.positions).any():
        yield Variant(change(positions=true_positions), "but not everywhere", {"counted": "in part"})


@fault(
    "mask.padding",
    (Softmax, Mix),
    does="Padding is attended",
    needs=_NEEDS_MASK,
    fix="pass the attention mask to the kernel, and extend it at each decode step",
)
def _padding_attended(site: Site[Softmax | Mix]) -> Iterator[Variant]:
    if isinstance(site.run, BatchedRun):
        yield from _seeing_too(site.graph, site.run, site.run.lane.owners == PADDING)


@fault(
    "mask.other_sequence",
    (Softmax, Mix),
    does="Attention reaches into the sequences that are packed before this one",
    needs=_NEEDS_MASK,
    fix="pass the sequences' boundaries to the kernel, or make the mask block-diagonal",
)
def _neighbours_attended(site: Site[Softmax | Mix]) -> Iterator[Variant]:
    if isinstance(site.run, BatchedRun):
        yield from _seeing_too(site.graph, site.run, ~np.isin(site.run.lane.owners, (PADDING, site.run.sequence)))


@fault(
    "cache.other_sequence",
    (Cache, Scores, Mix),
    does="Attention reads another sequence's cache",
    needs="each sequence has its own rows of the cache",
    fix="add the sequence's offset, or look up its own block table, wherever the cache is written and read",
)
def _other_cache(site: Site[Operation]) -> Iterator[Variant]:
    run = site.run
    if not isinstance(run, BatchedRun):
        return
    numbers = sorted(run.lanes)
    own = numbers.index(run.sequence)
    for other in sorted({numbers[index % len(numbers)] for index in (0, -1, own - 1, own + 1)} - {run.sequence}):
        lane = run.lanes[other]
        # Rows of a padded batch are found by their slot, and those of a packed one by their position.
        slots = np.flatnonzero(lane.owners == other) if lane is run.lane else run.slots[run.slots < len(lane.owners)]
        rows = _cached(lane, lane.counted(0) if lane.positions is None else lane.positions, slots, apart=True)
        yield Variant(_reading(site.graph, rows, False), f"that of sequence {other}", {"sequence": other})
        if run.calls.any() and not isinstance(site.operation, Cache):
            detail = f"that of sequence {other}, for the rows of earlier calls"
            yield Variant(_reading(site.graph, rows, True), detail, {"sequence": other, "rows": "past"})


def _cached(lane: Lane, positions: Array, slots: Array, apart: bool) -> Rows:
    key = tuple(positions.tolist())
    return lambda name: np.nan_to_num(lane.caches(key, apart)[name][slots])


def _reading(graph: Graph, foreign: Rows, only_past: bool) -> Edit:
    """The cache holds the `foreign` rows as far as they go, or attention reads those."""

    def replaced(name: str, own: Array, rows: Array) -> Array:
        values, result = foreign(name), own.copy()
        result[:, rows < len(values)] = values[rows[rows < len(values)]]
        return result

    def hold(name: str, inner: Operation, context: Context, *inputs: Array) -> Array:
        return replaced(name, inner.apply(context, *inputs), context.rows)

    def read(name: str, inner: Operation, context: Context, first: Array, cache: Array, *rest: Array) -> Array:
        other = replaced(name, cache, np.arange(context.keys))
        if only_past:
            return read_past_from_last(inner, context, first, cache, *rest, other)
        return inner.apply(context, first, other, *rest)

    def edit(node: Node) -> Node | None:
        if isinstance(node.operation.core, Cache):
            return replace(node, operation=Wrapped(node.operation, partial(hold, node.name)))
        if 0 in node.operation.spanning:
            return None
        return replace(node, operation=Wrapped(node.operation, partial(read, graph[node.name].inputs[1])))

    return edit


def _seeing_too(graph: Graph, run: BatchedRun, seen: Array) -> Iterator[Variant]:
    """Queries also see the earlier ones of the slots `seen`, whose positions the trace may leave open."""
    lane, slots = run.lane, np.flatnonzero(seen[: run.slots[-1]])
    if not len(slots):
        return
    rope = next((node.operation for node in graph if isinstance(node.operation, Rope)), None)
    options = {
        "": lane.counted(0),
        "with positions that count all slots": np.arange(len(lane.owners)),
        "with padding at position 1": lane.counted(1),
    }
    keys = graph.by_role.get("k_cache", [])[:1]
    known: list[Array] = []
    for form, positions in (options if lane.positions is None else {"": lane.positions}).items() if keys else ():
        if rope:  # only distances matter, and the graph may count this sequence from another start
            positions = positions - positions[run.slots[0]] + rope.positions(run)[0]
        foreign = _cached(lane, positions, slots, apart=False)
        if not any(np.array_equal(foreign(keys[0]), each) for each in known):  # captured keys leave nothing open
            known.append(foreign(keys[0]))
            yield Variant(_attending(graph, run, slots, foreign), form, {"form": form} if form else {})


def _attending(graph: Graph, run: BatchedRun, slots: Array, foreign: Rows) -> Edit:
    """The foreign keys take a share of the softmax, and that share goes to their values."""

    def foreign_scores(scores: Node, softmax: Softmax, context: Context, queries: Array) -> Array:
        """`[lanes, rows, heads, slots]`, masked."""
        values = scores.operation.apply(replace(context, keys=len(slots)), queries, foreign(scores.inputs[1])[None])
        distance = run.slots[context.rows, None] - slots
        visible = (distance > 0) & (distance < (softmax.window or np.inf))
        return np.where(visible[:, None], values.reshape(*values.shape[:2], softmax.heads, -1), -np.inf)

    def edit(node: Node) -> Node | None:
        scores, probabilities = graph.sibling(node, "scores"), graph.sibling(node, "probs")
        if not scores or not probabilities or node.operation.spanning != graph[node.name].operation.spanning:
            return None
        softmax = probabilities.operation
        if not isinstance(softmax, Softmax) or not isinstance(scores.operation, Scores):
            return None
        other_scores = partial(foreign_scores, scores, softmax)

        def lose_share(inner: Operation, context: Context, *inputs: Array) -> Array:
            own = inputs[0].reshape(*inputs[0].shape[:2], softmax.heads, -1)
            own = np.where(softmax.visible(context.run, context.rows, context.keys)[:, None], own, -np.inf)
            totals = [np.logaddexp.reduce(each, axis=-1) for each in (own, other_scores(context, inputs[-1]))]
            share = np.repeat(1 / (1 + np.exp(totals[1] - totals[0])), context.keys, axis=-1)
            result: Array = inner.apply(context, *inputs[:-1]) * share
            return result

        def mix_share(inner: Operation, context: Context, *inputs: Array) -> Array:
            left = 1 - inputs[0].reshape(*inputs[0].shape[:2], softmax.heads, -1).sum(axis=-1, keepdims=True)
            weights = softmax.normalise(context, other_scores(context, inputs[-1])) * left
            values = foreign(graph[node.name].inputs[1])[None]
            mixed = inner.core.apply(context, weights.reshape(*weights.shape[:2], -1), values)
            result: Array = inner.apply(context, *inputs[:-1]) + mixed
            return result

        compute = lose_share if node.name == probabilities.name else mix_share
        return replace(node, operation=Wrapped(node.operation, compute), inputs=(*node.inputs, scores.inputs[0]))

    return edit
