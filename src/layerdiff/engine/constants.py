"""The weights and tables of fused steps, in forms that any backend can load."""

from dataclasses import replace

import numpy as np

from layerdiff.graph.node import Context
from layerdiff.graph.rope import Rope
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import STORAGE, Array
from layerdiff.numerics.rounding import EXACT
from layerdiff.weights.store import Store, Weight


def stored_rows(weight: Weight, store: Store) -> tuple[str, Array]:
    """A matrix's type and its bytes `[outputs, bytes per row]`, as stored unless a view changes the values."""
    tensor, rows = store.tensors[weight.name], slice(weight.first, weight.first + weight.shape[0])
    if weight.reader or weight.order or (weight.transposed and tensor.type not in STORAGE):
        return "float32", np.ascontiguousarray(weight.read(store), np.float32).view(np.uint8)
    if weight.transposed:
        return tensor.type, np.ascontiguousarray(tensor.raw().view(STORAGE[tensor.type]).T[rows]).view(np.uint8)
    return tensor.type, tensor.raw(rows.start, rows.stop)


def rope_tables(rope: Rope, store: Store, positions: int) -> Array:
    """Cosines and sines `[tables, positions, 2, pairs]`: what the reference operation makes of the pairs (1, 0).

    The last table is for the calls that end past `rope.short_length`, and the first for the others.
    """
    if rope.long_divisors:
        both = (replace(rope, divisors=each, long_divisors=None) for each in (rope.divisors, rope.long_divisors))
        return np.concatenate([rope_tables(each, store, positions) for each in both])
    run = Run(np.zeros(positions, np.int64), np.zeros(positions, np.int64))
    unit = np.zeros((1, positions, rope.head_size), np.float32)
    unit[..., rope.pairs[0]] = 1
    turned = rope.apply(Context(store, run, EXACT, run.positions, positions), unit)[0]
    return np.stack([turned[:, members] for members in rope.pairs], axis=1)[None]
