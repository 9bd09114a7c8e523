"""A KV cache that does not hold what was computed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.faults.definition import Edit, Site, Variant, fault
from layerdiff.faults.edits import Wrapped, after, around, by_call, change, moving_rows, rewire
from layerdiff.faults.places import relative
from layerdiff.faults.solvers import match_rows
from layerdiff.faults.wording import moves
from layerdiff.graph.attention import Cache, Mix, Scores, Softmax, Visibility
from layerdiff.graph.node import Context, Node, Operation
from layerdiff.graph.operations import Positions
from layerdiff.graph.rope import Rope
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array

_NEEDS = "slot p of a layer's cache holds that layer's keys (after RoPE) and values for position p"
_FIX = "write each token's keys and values at its position, in this layer's own buffer, before attention reads them"

Contents = Callable[[Run], Array]
"""Gives `[calls, slots]`: the token whose row each slot holds when a call reads it, or -1 for zeros."""

_PARTNERS = {"k_cache": "scores", "scores": "k_cache", "v_cache": "attn", "attn": "v_cache"}


def _holding(site: Site[Operation], contents: Contents, form: str) -> Variant:
    """Edits a cache and the operation that reads it, so that they see `contents`."""
    graph = site.graph

    def read(inner: Operation, context: Context, first: Array, cache: Array, *rest: Array) -> Array:
        # The cache node has each slot as its own token's call saw it, leftovers included. Other calls can differ.
        run, (*extra, written) = context.run, rest
        history = contents(run)[:, : context.keys]
        at_first = history[run.calls[: context.keys], np.arange(context.keys)]
        parts = []
        for call in np.unique(run.calls[context.rows]):
            held, rows = history[call], run.calls[context.rows] == call
            moved = written[:, held.clip(0, context.keys - 1)] * (held >= 0)[:, None]
            seen = np.where((held == at_first)[:, None], cache, moved)
            parts.append(inner.apply(replace(context, rows=context.rows[rows]), first[:, rows], seen, *extra))
        return np.concatenate(parts, axis=1)

    def edit(node: Node) -> Node | None:
        if isinstance(node.operation.core, Cache):
            return moving_rows(lambda run: contents(run)[run.calls, run.positions])(node)
        if 0 in node.operation.spanning:
            return None
        written = graph[graph[node.name].inputs[1]].inputs[0]
        operation = Wrapped(node.operation, read, (*node.operation.spanning, len(node.inputs)), ahead=True)
        return replace(node, operation=operation, inputs=(*node.inputs, written))

    return Variant(edit, form, {"form": form}, rare=not site.onsets, partner=_PARTNERS.get(site.node.role, ""))


def _written_at(slots: Positions, run: Run) -> Array:
    targets, held = slots(run), np.full(len(run), -1)
    history = []
    for call in range(len(run.call_lengths)):
        tokens = np.flatnonzero((run.calls == call) & (targets >= 0) & (targets < len(run)))
        held[targets[tokens]] = tokens
        history.append(held.copy())
    return np.array(history)


@fault(
    "cache.not_written",
    Cache,
    does="Rows never reach the cache, so attention reads zeros or leftovers",
    needs=_NEEDS,
    fix=_FIX,
)
def _not_written(site: Site[Cache]) -> Iterator[Variant]:
    def without_last(values: Array) -> Array:
        return np.concatenate([values[:, :-1], 0 * values[:, -1:]], axis=1)

    if site.onsets:
        yield Variant(after(np.zeros_like))
    yield Variant(by_call(without_last), "the last row of each call", {"rows": "last"}, rare=True)


@fault(
    "cache.wrong_slot",
    (Cache, Scores, Mix),
    does="Rows are written to the wrong slots of the cache",
    needs=_NEEDS,
    fix=_FIX,
)
def _wrong_slot(site: Site[Operation]) -> Iterator[Variant]:
    def wrapped(size: int, run: Run) -> Array:
        return run.positions % size

    def stuck(size: int, run: Run) -> Array:
        return run.positions.clip(max=size)

    forms: dict[str, Positions] = {
        "one slot late": lambda run: run.positions + 1,
        "one slot early": lambda run: run.positions - 1,
    }
    if site.run.calls.any():
        forms |= {
            "each call writes from slot 0": lambda run: run.positions - run.call_start,
            "decode writes one slot early": lambda run: run.positions - run.decoding,
            "decode writes one slot late": lambda run: run.positions + run.decoding,
            "decode writes to slot 0": lambda run: run.positions * ~run.decoding,
            "later calls write one slot early": lambda run: run.positions - (run.calls > 0),
            "later calls write one slot late": lambda run: run.positions + (run.calls > 0),
        }
    for onset in site.onsets[:2]:
        # A call that wraps round spoils rows that its own earlier tokens read.
        for size in (onset, *range(-(-onset // 8) * 8, int(site.run.call_stop[onset]), 8))[:5]:
            forms[f"the slot wraps round at {size}"] = partial(wrapped, size)
        forms[f"the slot stays at {onset - 1}"] = partial(stuck, onset - 1)
    for form, slots in forms.items():
        yield _holding(site, partial(_written_at, slots), form)
    if isinstance(site.operation, Cache) and site.own and (found := match_rows(site.own)) is not None:
        yield Variant(moving_rows(lambda run: found), f"token {moves(found.tolist())}", solved=True)


@fault("cache.stale", (Cache, Scores, Mix), does="Attention reads a cache that is out of date", needs=_NEEDS, fix=_FIX)
def _stale(site: Site[Operation]) -> Iterator[Variant]:
    def keeping(rule: Visibility, run: Run) -> Array:
        return np.where(rule(run, run.last_rows[:, None], run.positions), run.positions, -1)

    forms: dict[str, Visibility] = {
        "earlier calls' rows are zeros": lambda run, query, key: key >= run.call_start[query],
        "decode reads before it writes": lambda run, query, key: (key < query) | ~run.decoding[query],
        "decoded rows are not kept": lambda run, query, key: (key == query) | ~run.decoding[key],
    }
    for form, rule in forms.items() if site.run.calls.any() else ():
        yield _holding(site, partial(keeping, rule), form)


@fault(
    "cache.lost",
    Softmax,
    does="Attention does not reach some of the cached rows",
    needs=_NEEDS,
    fix="append each call's keys and values to the cache, and attend over all of it",
)
def _lost(site: Site[Softmax]) -> Iterator[Variant]:
    forms: dict[str, Visibility] = {
        "each call sees only itself": lambda run, query, key: (key <= query) & (key >= run.call_start[query]),
        "decoded rows are not appended": lambda run, query, key: (key == query) | ((key < query) & ~run.decoding[key]),
        "only the first call is kept": lambda run, query, key: (
            (key <= query) & ((run.calls[key] == 0) | (key >= run.call_start[query]))
        ),
        "only the previous call is kept": lambda run, query, key: (
            (key <= query) & (run.calls[key] >= run.calls[query] - 1)
        ),
    }
    for form, rule in forms.items() if site.run.calls.any() else ():
        yield Variant(change(visibility=rule), form, {"form": form}, rare=not site.onsets)


@fault("cache.wrong_tensor", (Cache, Scores, Mix), does="The cache holds another tensor", needs=_NEEDS, fix=_FIX)
def _wrong_tensor(site: Site[Operation]) -> Iterator[Variant]:
    graph, is_cache = site.graph, isinstance(site.operation, Cache)
    for_keys = site.node.role in ("k_cache", "scores")
    unrotated = "k_norm" if graph.sibling(site.node, "k_norm") else "k"
    rotated = "k_rope" if graph.sibling(site.node, "k_rope") else "k"
    own = rotated if for_keys else "v"

    def in_layer_0(node: Node) -> Node | None:
        return relative(graph, own, -node.layer)(node) if node.layer else None

    forms = {
        "the previous layer's rows": relative(graph, own, -1),
        "layer 0's rows": in_layer_0,
        "keys and values are swapped": relative(graph, "v" if for_keys else rotated),
    }
    if for_keys and rotated != "k":
        forms["keys from before RoPE"] = relative(graph, unrotated)
    for form, find in forms.items():
        rare = form.startswith(("keys and", "layer 0"))
        if is_cache:
            yield Variant(rewire(0, find), form, {"form": form}, rare)
        elif site.run.calls.any():
            yield Variant(
                _past_from(find), f"{form}, from earlier calls", {"form": form, "rows": "past"}, not site.onsets
            )
    if not is_cache and site.onsets:  # one kernel, such as decode's, lacks the layer's offset
        yield Variant(rewire(1, in_layer_0), "layer 0's rows, as attention reads it", {"form": "read from layer 0"})


def read_past_from_last(inner: Operation, context: Context, *inputs: Array) -> Array:
    """Attention that reads the rows of earlier calls from one more input, and its own call's from the right place."""
    first, fresh, *rest, stored = inputs
    past = np.arange(context.keys) < context.run.call_start[context.rows, None]
    if isinstance(inner.core, Scores):
        old, new = inner.apply(context, first, stored, *rest), inner.apply(context, first, fresh, *rest)
        return np.where(np.tile(past, new.shape[-1] // context.keys), old, new)
    past = np.tile(past, first.shape[-1] // context.keys)
    total: Array = inner.apply(context, first * past, stored, *rest) + inner.apply(context, first * ~past, fresh, *rest)
    return total


def _past_from(find: Callable[[Node], Node | None]) -> Edit:
    def edit(node: Node) -> Node | None:
        source = None if 0 in node.operation.spanning else find(node)
        operation = Wrapped(node.operation, read_past_from_last, (*node.operation.spanning, len(node.inputs)))
        return source and replace(node, operation=operation, inputs=(*node.inputs, source.name))

    return edit


@fault(
    "cache.shared",
    (Scores, Mix),
    does="Layers share a cache, so the rows of earlier calls are a later layer's",
    needs=_NEEDS,
    fix="add the layer's offset wherever the cache is written and read",
)
def _shared(site: Site[Operation]) -> Iterator[Variant]:
    graph, evidence = site.graph, site.evidence
    if evidence is None or not site.onsets or not site.run.calls.any():
        return

    def edit(step: int, node: Node) -> Node | None:
        layer, cache = node.layer or 0, graph[graph[node.name].inputs[1]]
        later = graph.sibling(cache, cache.role, min(step, graph.layers - 1 - layer))
        if later is None or later is cache or later.width != cache.width:
            return None

        def read(inner: Operation, context: Context, *inputs: Array) -> Array:
            # A graph has no cycles, so the later layer's rows come from the trace.
            stored = context.rounding.at("output", evidence.value(later.name)[None, : context.keys])
            return read_past_from_last(inner, context, *inputs, context.rounding.at("cache", stored))

        return around(read)(node)

    for form, step in {"the last layer's": graph.layers, "the next layer's": 1}.items():
        yield Variant(partial(edit, step), form, {"form": form}, rare=True)


@fault(
    "cache.rotated_again",
    Scores,
    does="RoPE is applied to keys that are already in the cache",
    needs=_NEEDS,
    fix="rotate only this call's keys, before they join the cached ones",
)
def _rotated_again(site: Site[Scores]) -> Iterator[Variant]:
    def edit(most: float, node: Node) -> Node | None:
        source = site.graph.sibling(node, "k_rope")
        if source is None or not isinstance(rope := source.operation.core, Rope):
            return None

        def read(inner: Operation, context: Context, queries: Array, keys: Array, *rest: Array) -> Array:
            run, parts = context.run, []
            for call in np.unique(run.calls[context.rows]):
                turns, rows = (call - run.calls).clip(0, most) * run.positions, run.calls[context.rows] == call
                again = replace(rope, positions=partial(lambda turns, run: turns, turns))
                seen = again.apply(replace(context, rows=np.arange(context.keys)), keys)
                parts.append(inner.apply(replace(context, rows=context.rows[rows]), queries[:, rows], seen, *rest))
            return np.concatenate(parts, axis=1)

        return around(read)(node)

    for form, most in {"as they are read": 1, "once more in every call": np.inf}.items() if site.onsets else ():
        yield Variant(partial(edit, most), form, {"form": form}, rare=True)


@fault(
    "cache.layout",
    Cache,
    does="The cache is written with heads and tokens in one order and read in the other",
    needs=_NEEDS,
    fix="use the same strides for the cache's writer and its reader",
)
def _layout(site: Site[Cache]) -> Iterator[Variant]:
    heads = site.node.heads
    forms: dict[str, Callable[[Array], Array]] = {
        "written by head": lambda values: values.reshape(*values.shape[:2], heads, -1).swapaxes(1, 2),
        "read by head": lambda values: values.reshape(len(values), heads, values.shape[1], -1).swapaxes(1, 2),
    }
    for form, function in forms.items():
        yield Variant(by_call(function), form, {"form": form}, rare=True)
