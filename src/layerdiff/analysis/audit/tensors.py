"""Judges a copy of a weight against what its number types should cost. Plain arrays in, plain figures out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, STORAGE, Array, narrowest_format
from layerdiff.weights.tensor import quantisation_spread

# One rounding to a float is at most 2.33 times its typical error, and so is a block of 32 whose scale is set by one
# outlier. Blocks that share a quantised scale add to that, which single rows feel more than the whole.
_TENSOR_LIMIT, _ROW_LIMIT = 3.0, 4.0
_LARGEST_LIMIT = 0.9  # zeros have an error of 1, and no quantiser does that badly
_COARSER_THAN_Q8 = quantisation_spread(7)  # the types that use an importance matrix
_VALUES_PER_GIVEN_UP = 128
_FLOATS = {"float16": FLOAT16, "bfloat16": BFLOAT16}


@dataclass(frozen=True)
class Comparison:
    """`error` and `noise` are relative L2 over the whole tensor."""

    error: float
    noise: float
    excess: float
    """Error over its limit, by the worst of whole tensor, row and overall scale. Above 1 fails."""
    scale: float
    """The factor on the expected values that fits best."""
    bad_rows: Array

    @property
    def agrees(self) -> bool:
        return self.excess <= 1


def compare_tensor(actual: Array, expected: Array, types: Sequence[str] = (), step: float = 0.0) -> Comparison:
    """Compare `actual` with `expected`, or with as many of its first values as `actual` has.

    `types` are those that the values went through, such as `float16` or `Q4_K`. `step` is the last printed digit.
    """
    if actual.shape != expected.shape:
        expected = expected.reshape(-1)[: actual.size].reshape(actual.shape)
    return compare_blocks([(actual, expected)], types, step)


def compare_blocks(blocks: Iterable[tuple[Array, Array]], types: Sequence[str], step: float = 0.0) -> Comparison:
    """The same for a tensor that comes as pairs of `[rows, columns]` blocks, the actual one first."""
    quantised = [_quantisation_cost(name) for name in types if name not in STORAGE]
    coarse = math.hypot(*(spread for spread, _ in quantised))
    floor = max([step / 2, *(floor for _, floor in quantised)])
    with np.errstate(all="ignore"):
        sums = [_row_sums(actual, expected, types, coarse, floor) for actual, expected in blocks]
        errors, given_up, squares, products, noises, counts = np.concatenate(sums, axis=1)
        total = max(float(squares.sum()), 1e-60)
        error, noise = math.sqrt(errors.sum() / total), math.sqrt(noises.sum() / total)
        scale = 1 + float(products.sum()) / total
        judged = np.maximum(errors - given_up, 0)
        rows = np.sqrt(judged / np.maximum(noises, 1e-60)) / _ROW_LIMIT
        whole = math.sqrt(judged.sum() / total) / max(_TENSOR_LIMIT * noise, 1e-30)
    excesses = [whole, error / _LARGEST_LIMIT * (noise < 1), float(rows.max(initial=0))]
    if coarse:
        # A wrong scale can hide under the noise, but noise hardly moves the fitted one: least squares shrinks it
        # by the square of the error.
        excesses.append(abs(scale - 1) / (noise * (0.25 + 1.5 * noise + 5 / math.sqrt(max(counts.sum(), 1)))))
    excess = max(excesses) if math.isfinite(error) else math.inf
    return Comparison(error, noise, excess, scale, np.flatnonzero(~(rows <= 1)))


def _row_sums(actual: Array, expected: Array, types: Sequence[str], coarse: float, floor: float) -> Array:
    """`[6, rows]`: squared error, its intended part, squared size, error times value, squared noise, count."""
    actual, expected = (np.atleast_2d(np.asarray(each, np.float32)) for each in (actual, expected))
    actual, expected = (each.reshape(-1, each.shape[-1]) for each in (actual, expected))
    difference = actual - expected
    errors, squares, products = (
        np.vecdot(first, second).astype(np.float64)
        for first, second in ((difference, difference), (expected, expected), (difference, expected))
    )
    formats = [FLOAT32, *(_FLOATS[name] for name in types if name in _FLOATS)]
    if not coarse and errors.any():
        formats.append(narrowest_format(actual))  # it may have been widened from a narrower file
    spread = math.hypot(coarse, *(each.spread for each in set(formats)))
    floor = max(floor, *(each.smallest / 2 for each in formats))
    counts = np.full(len(errors), actual.shape[1])
    noises, given_up = squares * spread**2 + counts * floor**2, np.zeros(len(errors))
    if coarse > _COARSER_THAN_Q8:
        doubtful = errors > _TENSOR_LIMIT**2 * noises
        given_up[doubtful] = _given_up(actual[doubtful], expected[doubtful])
    return np.stack([errors, given_up, squares, products, noises, counts])


def _given_up(actual: Array, expected: Array) -> Array:
    """The squared error `[rows]` of each row's few worst values that shrank.

    With an importance matrix, the quantiser clips an outlier in a column whose input is always small, to fit the rest
    of its block better. That error is of the outlier's size, however many bits the type has.
    """
    shrank = (np.abs(actual) < np.abs(expected)) & (actual * expected >= 0)
    losses = np.sort(np.square(actual - expected) * shrank, axis=1)
    worst: Array = losses[:, losses.shape[1] - losses.shape[1] // _VALUES_PER_GIVEN_UP :].sum(axis=1)
    return worst


def _quantisation_cost(type_name: str) -> tuple[float, float]:
    """The typical relative error of a GGUF block type, and the absolute one that its float16 scale adds."""
    import gguf

    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return quantisation_spread(8 * size / block), FLOAT16.smallest * (64 if block <= 32 else 1024)
