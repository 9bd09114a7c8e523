"""Softmax kernels, fused or not, that reduce over the wrong values."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.faults.definition import Site, Variant, fault
from layerdiff.faults.edits import Wrapped, before, change
from layerdiff.faults.varieties import OddSoftmax
from layerdiff.graph.attention import Mix, Softmax
from layerdiff.graph.node import Context, Node, Operation
from layerdiff.numerics.formats import Array


@fault(
    "kernel.softmax_axis",
    Softmax,
    does="The softmax runs over the queries of a call",
    needs="each query's probabilities sum to one over its keys",
    fix="normalise over the last axis of the scores",
)
def _softmax_axis(site: Site[Softmax]) -> Iterator[Variant]:
    def compute(inner: Operation, context: Context, scores: Array) -> Array:
        assert isinstance(inner, Softmax)
        run, rows = context.run, np.arange(context.keys)
        seen = np.tile(inner.visible(run, rows, context.keys), inner.heads)
        parts = []
        for call in np.split(np.where(seen, scores, -np.inf), run.last_rows[run.last_rows < rows[-1]] + 1, axis=1):
            weights = np.exp(call - call.max(axis=1, keepdims=True).clip(-1e30))
            parts.append(weights / weights.sum(axis=1, keepdims=True).clip(1e-30))
        return np.concatenate(parts, axis=1)[:, context.rows]

    def edit(node: Node) -> Node | None:
        plain = isinstance(node.operation, Softmax)
        return replace(node, operation=Wrapped(node.operation, compute, (0,), ahead=True)) if plain else None

    yield Variant(edit, rare=True)


@fault(
    "kernel.softmax_tiles",
    Softmax,
    does="The softmax does not combine its tiles of keys correctly",
    needs="one maximum and one sum over all keys",
    fix="rescale earlier tiles when the running maximum changes, and divide once",
)
def _softmax_tiles(site: Site[Softmax]) -> Iterator[Variant]:
    def tiled(tile: int, form: str, scores: Array) -> Array:
        keys = scores.shape[-1]
        padded = np.pad(scores, [(0, 0)] * 3 + [(0, -keys % tile)], constant_values=-np.inf)
        tiles = padded.reshape(*scores.shape[:-1], -1, tile)
        largest = tiles.max(axis=-1, keepdims=True).clip(-1e30)
        weights = np.exp(tiles - (np.maximum.accumulate(largest, axis=-2) if form == "no rescaling" else largest))
        total = weights.sum(axis=-1 if form == "a sum for each tile" else (-1, -2), keepdims=True)
        result: Array = (weights / total.clip(1e-30)).reshape(padded.shape)[..., :keys]
        return result

    def short_sum(keys: int, scores: Array) -> Array:
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result: Array = weights / weights[..., :keys].sum(axis=-1, keepdims=True)
        return result

    for tile in site.onsets:
        edit = change(OddSoftmax, form=partial(short_sum, tile))
        yield Variant(edit, f"its sum covers only the first {tile} keys", {"keys": tile}, rare=True)
        for form in ("a sum for each tile", "a maximum for each tile", "no rescaling"):
            edit = change(OddSoftmax, form=partial(tiled, tile, form))
            yield Variant(edit, f"{form}, with tiles of {tile}", {"tile": tile, "form": form}, rare=True)


@fault(
    "kernel.stale_accumulator",
    Mix,
    does="Fused attention does not rescale its output when a later tile of keys raises the maximum",
    needs="earlier tiles scaled by exp(old maximum − new maximum)",
    fix="rescale the accumulator along with the running sum",
)
def _stale_accumulator(site: Site[Mix]) -> Iterator[Variant]:
    def unscaled(tile: int, probabilities: Array) -> Array:
        by_key = probabilities.reshape(*probabilities.shape[:2], site.node.heads, -1)
        keys = by_key.shape[-1]
        running = np.maximum.accumulate(by_key, axis=-1)
        result: Array = (
            by_key * running[..., -1:] / running[..., (np.arange(keys) | tile - 1).clip(max=keys - 1)].clip(1e-30)
        )
        return result.reshape(probabilities.shape)

    for tile in (8, 16, 32, 64, 128) if site.onsets else ():
        if tile <= site.onsets[0]:
            yield Variant(before(0, partial(unscaled, tile)), f"with tiles of {tile}", {"tile": tile}, rare=True)
