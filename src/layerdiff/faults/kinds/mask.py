"""Queries that see the wrong keys."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import around, chain, change, rebuild
from layerdiff.faults.layer_kinds import from_other_kind, local_layers
from layerdiff.faults.solvers import seen_keys
from layerdiff.faults.varieties import OddSoftmax
from layerdiff.faults.wording import ranges
from layerdiff.graph.attention import Mix, Softmax, Visibility
from layerdiff.graph.node import Context, Operation
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array

_NEEDS = "each query sees itself and the keys before it, within the sliding window if there is one"
_MOST_KEYS_SOLVED = 256


def _seeing(rule: Visibility, detail: str = "", rare: bool = False, **params: Any) -> Variant:
    """A mask that follows `rule`, within the window that the node has."""

    ahead = bool(rule(Run.from_calls([[0, 0]]), np.zeros((1, 1), int), np.arange(2))[0, 1])

    def make(softmax: Softmax) -> Softmax:
        window = softmax.window or 1 << 40
        return replace(
            softmax,
            sees_later_keys=ahead,
            visibility=lambda run, query, key: rule(run, query, key) & (key > query - window),
        )

    return Variant(rebuild(make), detail, params, rare)


@fault(
    "mask.missing",
    Softmax,
    does="There is no causal mask, so tokens see later tokens of their call",
    needs=_NEEDS,
    fix="set the scores of later keys to minus infinity before the softmax",
)
def _missing(site: Site[Softmax]) -> Iterator[Variant]:
    yield _seeing(lambda run, query, key: key >= 0 * query)
    if site.operation.window:
        yield Variant(
            change(visibility=lambda run, query, key: key >= 0 * query, sees_later_keys=True),
            "nor a window",
            {"window": None},
            rare=True,  # under scores that were captured with their mask, a missing window alone looks the same
        )


@fault(
    "mask.shifted",
    Softmax,
    does="The causal mask's diagonal is shifted",
    needs=_NEEDS,
    fix="let query i see keys up to and including i",
)
def _shifted(site: Site[Softmax]) -> Iterator[Variant]:
    yield _seeing(lambda run, query, key: key <= query + 1, "each token sees the next one", shift=1)
    yield _seeing(lambda run, query, key: key < query.clip(1), "tokens do not see themselves", shift=-1)
    yield _seeing(lambda run, query, key: key < query, "tokens do not see themselves", True, shift=-1, first="empty")
    yield _seeing(lambda run, query, key: key >= query, "it is transposed", True, shift="transposed")


@fault(
    "mask.by_tile",
    Softmax,
    does="The causal mask hides only whole tiles of keys, so tokens see later tokens of their own tile",
    needs=_NEEDS,
    fix="mask key by key in the tiles on the diagonal",
)
def _by_tile(site: Site[Softmax]) -> Iterator[Variant]:
    def up_to_tile(tile: int, run: Run, query: Array, key: Array) -> Array:
        seen: Array = key // tile <= query // tile
        return seen

    for tile in (4, 8, 16, 32, 64, 128):
        if tile < site.run.call_stop[~site.run.decoding].max():
            yield _seeing(partial(up_to_tile, tile), f"tiles of {tile}", True, tile=tile)


@fault(
    "mask.anchored",
    Softmax,
    does="The causal mask ignores the cached tokens: query i of a call sees keys 0 to i",
    needs=_NEEDS,
    fix="align the mask with the last key, not the first (is_causal is wrong once there is a cache)",
)
def _anchored(site: Site[Softmax]) -> Iterator[Variant]:
    if site.run.calls.any():
        yield Variant(change(visibility=lambda run, query, key: key <= query - run.call_start[query]))


@fault(
    "mask.window",
    Softmax,
    does="The sliding window has the wrong size",
    needs=_NEEDS,
    fix="take the window from the config; it counts the query's own key",
)
def _window(site: Site[Softmax]) -> Iterator[Variant]:
    def resized(size: int | None, local_only: bool, softmax: Softmax) -> Softmax | None:
        return replace(softmax, window=size) if softmax.window or not local_only else None

    right = site.operation.window
    sizes: set[int | None] = {*site.onsets, 1}
    if right:
        sizes |= {None, right + 1, right - 1}
    if local := local_layers(site.graph):  # the window of the other kind of layer is a fault of its own
        softmax = site.graph[f"layers.{local.index(True)}.probs"].operation.core
        window = softmax.window if isinstance(softmax, Softmax) and softmax.window else 0
        sizes = (sizes | {window + 1, window - 1}) - {None, window}
        right = right if site.evidence else window
    for size in sizes - {right, 0}:
        detail = f"{size or 'none'}, not {right or 'none'}"
        yield Variant(rebuild(partial(resized, size, bool(right))), detail, {"window": size}, rare=size == 1)


@fault(
    "mask.layer_kind",
    Softmax,
    does="The sliding window is on the wrong layers",
    needs="a window in the local layers and none in the global ones, as layer_types lists them",
    fix="take each layer's kind from layer_types or sliding_window_pattern, and pass the window to the kernel",
)
def _layer_kind(site: Site[Softmax]) -> Iterator[Variant]:
    yield from from_other_kind(site, lambda other: change(window=other.window), "mask")


@fault(
    "mask.first_keys",
    Softmax,
    does="Some keys at the start or the end are hidden",
    needs=_NEEDS,
    fix="check the range of keys that the kernel visits, and the padding mask",
)
def _first_keys(site: Site[Softmax]) -> Iterator[Variant]:
    def below(limit: int, run: Run, query: Array, key: Array) -> Array:
        return (key <= query) & (key < limit)

    def in_block(size: int, run: Run, query: Array, key: Array) -> Array:
        seen: Array = (key <= query) & (key // size == query // size)
        return seen

    yield _seeing(lambda run, query, key: (key <= query) & (key >= query.clip(max=1)), "key 0", hidden="first")
    for onset in site.onsets:
        yield _seeing(partial(below, onset), f"keys from {onset} on", limit=onset)
        yield _seeing(partial(in_block, onset), f"keys outside the query's block of {onset}", True, block=onset)


@fault(
    "mask.multiplied",
    Softmax,
    does="Hidden keys get a score of zero, so they keep some weight",
    needs=_NEEDS,
    fix="add minus infinity to hidden scores; do not multiply by a mask of ones and zeros",
)
def _multiplied(site: Site[Softmax]) -> Iterator[Variant]:
    yield Variant(change(OddSoftmax, masked_score=0.0))


@fault(
    "mask.empty_slots",
    Softmax,
    does="Empty slots (padding, or unused cache) take part in the softmax",
    needs=_NEEDS,
    fix="mask every slot that holds no token of this sequence",
)
def _empty_slots(site: Site[Softmax]) -> Iterator[Family]:
    yield Family("slots", lambda value: change(OddSoftmax, sink=value), (1, 8, 64))


@fault(
    "mask.other", Softmax, does="Queries see other keys", needs=_NEEDS, fix="compare the engine's mask with these rows"
)
def _other(site: Site[Softmax]) -> Iterator[Variant]:
    evidence, run = site.evidence, site.run
    if evidence is None:
        return
    right = site.operation.visible(run, run.positions, len(run))
    seen, mix = right.copy(), evidence.node.operation.core
    wrong = np.flatnonzero(evidence.wrong)
    if site.own:
        observed, expected = (
            each.reshape(len(each), site.node.heads, -1) for each in (evidence.observed, evidence.expected)
        )
        too_small_to_tell = right[evidence.rows] & (expected.max(axis=1) < 1e-6)
        seen[evidence.rows] = (observed > 0).any(axis=1) | too_small_to_tell
    elif isinstance(mix, Mix) and evidence.observed.shape[1] == evidence.node.width and len(run) <= _MOST_KEYS_SOLVED:
        scores = evidence.value(site.node.inputs[0]).reshape(len(run), site.node.heads, -1)
        values = mix.cached(evidence.value(evidence.node.inputs[1])[None])[0]
        for index, row in zip(wrong, evidence.rows[wrong], strict=True):
            stop, mixed = run.call_stop[row], evidence.observed[index].reshape(site.node.heads, -1)
            seen[row, :stop] = seen_keys(scores[row, :, :stop], values[:, :stop], mixed, right[row, :stop])
    if len(changed := np.flatnonzero((seen != right).any(axis=1))):
        detail = "; ".join(
            f"query {row} sees {ranges(np.flatnonzero(seen[row])) or 'none'}" for row in changed[[0, -1]]
        )
        yield Variant(
            change(visibility=lambda run, query, key: seen[query, key], sees_later_keys=True), detail, solved=True
        )


@fault(
    "mask.weak",
    Softmax,
    does="The mask lowers hidden scores too little, so those keys keep some weight",
    needs=_NEEDS,
    fix="add minus infinity, or the type's most negative value, to hidden scores",
)
def _weak(site: Site[Softmax]) -> Iterator[Family]:
    def lowering(penalty: float) -> Edit:
        def compute(inner: Operation, context: Context, scores: Array, *rest: Array) -> Array:
            hidden = np.tile(np.arange(context.keys) > context.rows[:, None], site.node.heads)
            return inner.apply(context, scores - np.float32(penalty) * hidden, *rest)

        return chain(_seeing(lambda run, query, key: key >= 0 * query).edit, around(compute))

    yield Family("penalty", lowering, (1, 4, 10, 20), rare=True)
