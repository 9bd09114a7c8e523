"""Recognises a tensor that is another one transposed, permuted, scaled or shifted."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from layerdiff.analysis.audit.tensor_causes import matched_order
from layerdiff.numerics.distance import distance
from layerdiff.numerics.formats import Array

MOST_VALUES = 1 << 21
PERMUTED_COLUMNS = "permuted: the columns are in another order"

_FEWEST_TO_MATCH = 4
_FARTHEST_ROW_SHIFT = 8


def find_relation(first: Array, second: Array, width: int, limit: float) -> str:
    """What turns `second` into `first` to within `limit`, in words. Both have the same size, and rows of `width`."""
    with np.errstate(all="ignore"):
        target, source = first.astype(np.float32).reshape(-1, width), second.astype(np.float32)
        limit = min(limit, distance(target, source.reshape(-1, width)) / 5) if first.shape == second.shape else limit
        if not target.any():
            return "all zeros"
        for words, left, right in _candidates(target, source):
            if distance(left, right.reshape(left.shape)) <= limit:
                return words
        # Sorted noise looks alike too, so only the very same values count.
        same = np.array_equal(np.sort(target, axis=None), np.sort(source, axis=None))
        return "permuted: the same values in another order" if same else ""


def _candidates(first: Array, shaped: Array) -> Iterator[tuple[str, Array, Array]]:
    """Words, and two arrays that agree if the words are true. `first` is `[rows, width]`."""
    second, shaped = shaped.reshape(first.shape), shaped.squeeze()
    factor = float(np.vdot(first, second) / np.vdot(second, second))
    yield f"scaled by {factor:.4g}", first, second * factor
    offset = float(first.mean() - second.mean())
    yield f"shifted in value by {offset:+.4g}", first - offset, second
    for axes in list(permutations(range(shaped.ndim if shaped.ndim <= 4 else 0)))[1:]:
        yield (
            "transposed" if len(axes) == 2 else f"transposed: the axes are in the order {axes}",
            first,
            shaped.transpose(axes),
        )
    if min(first.shape) > 1:
        yield "transposed", first, second.reshape(first.shape[::-1]).T
    left: Array
    right: Array
    for unit, (left, right) in {"row": (first, second), "column": (first.T, second.T)}.items():
        for count in range(1, min(_FARTHEST_ROW_SHIFT, len(left) // 2) + 1):
            amount = f"{count} {unit}{'s' * (count > 1)}"
            yield f"shifted later by {amount}", left[count:], right[:-count]
            yield f"shifted earlier by {amount}", left[:-count], right[count:]
    flat, other = first.reshape(-1), second.reshape(-1)
    for words, left, right in (("later", flat, other), ("earlier", other, flat)):
        if count := _offset_of(right[:16], left):
            yield f"shifted {words} by {count} values", left[count:], right[:-count]
    for words, left, right in (
        ("permuted: the rows are in another order", first, second),
        (PERMUTED_COLUMNS, first.T, second.T),
    ):
        if left.shape[1] >= _FEWEST_TO_MATCH and len(order := matched_order(left, right)):
            yield words, left, right[order]


def _offset_of(start: Array, values: Array) -> int:
    """Where, in the first half of `values`, `start` fits best."""
    count = max(len(values) // 2 - len(start), 0)
    misfit = sum(np.abs(values[index : index + count + 1] - value) for index, value in enumerate(start))
    return int(np.argmin(misfit)) if count else 0
