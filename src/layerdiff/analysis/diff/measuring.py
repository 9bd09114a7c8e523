"""Measures the difference of two tensors, in blocks that stay in the processor's cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layerdiff.analysis.diff.pairing import Aligned
from layerdiff.numerics.formats import Array
from layerdiff.report.trace_results import Mismatch, Spread

_BLOCK = 1 << 18  # with smaller ones, threads spend their time handing over the interpreter's lock
_SMALLEST_ROW = 0.05  # of the median row: rows near zero would make any error look large


@dataclass(frozen=True)
class Tolerance:
    absolute: float
    relative: float

    def exceeded(self, first: Array, second: Array) -> Array:
        """NaN is never within it."""
        within = (np.abs(first - second) <= self.absolute + self.relative * np.abs(second)) & np.isfinite(second)
        outside: Array = ~(within | (first == second))
        return outside


@dataclass(frozen=True)
class Measures:
    """Over the places that are finite on both sides."""

    error: float
    worst_row: float
    l2: float
    linf: float
    mean_difference: float
    typical: float
    """The root mean square of the second tensor's median row."""
    sensitivity: float
    """The `error` that a difference of 1 in every value would make."""
    spreads: list[Spread]
    not_finite: int
    mismatches: int | None
    whole_numbers: bool
    partial: bool


def blocks(aligned: Aligned) -> Iterator[tuple[int, Array, Array]]:
    """The flat index of each block, and both sides as `[rows, width]`. A very long row comes in several."""
    size, width = math.prod(aligned.shape), aligned.width
    step = _BLOCK // width * width or (width if width < 16 * _BLOCK else _BLOCK)
    for start in range(0, size, step):
        first, second = aligned.first(start, start + step), aligned.second(start, start + step)
        rows = len(first) // width or 1
        yield start, first.reshape(rows, -1), second.reshape(rows, -1)


def measure(aligned: Aligned, tolerance: Tolerance | None = None) -> Measures:
    errors, sizes, extremes, totals = [], [], [], np.zeros(3)
    not_finite, mismatches, whole_numbers = 0, 0, False
    with np.errstate(all="ignore"):
        for _, first, second in blocks(aligned):
            whole_numbers = first.dtype.kind != "f" and second.dtype.kind != "f"
            if first.dtype.kind != "f" or second.dtype.kind != "f":
                first, second = first.astype(np.float64), second.astype(np.float64)
            mismatches += int(np.count_nonzero(tolerance.exceeded(first, second))) if tolerance else 0
            difference = first - second
            error, size = np.vecdot(difference, difference), np.vecdot(second, second)
            if not math.isfinite(error.sum() + size.sum()):
                finite = np.isfinite(first) & np.isfinite(second)
                not_finite += int(np.count_nonzero(~finite & (first != second)))
                first, second = (np.where(finite, each, 0).astype(np.float64) for each in (first, second))
                difference = first - second
                error, size = np.vecdot(difference, difference), np.vecdot(second, second)
            errors.append(error)
            sizes.append(size)
            np.abs(difference, out=difference)
            extremes.append((difference.max(), first.max(), second.max(), -first.min(), -second.min()))
            # A product with ones sums several times faster than `sum`.
            ones = np.ones(first.shape[1], difference.dtype)
            totals += [(each @ ones).sum() for each in (difference, first, second)]
    count, width = math.prod(aligned.shape), first.shape[1]
    squares, norms = np.concatenate(errors, dtype=np.float64), np.concatenate(sizes, dtype=np.float64)
    median = float(np.sort(norms)[len(norms) // 2]) or float(norms.mean())
    norms = np.maximum(norms, _SMALLEST_ROW**2 * median)
    # Against a reference of zeros, any value is wholly wrong.
    relative = squares / norms if median else np.sign(squares)
    linf, *bounds = np.max(extremes, axis=0).tolist()
    means = (totals / count).tolist()
    return Measures(
        math.sqrt(relative.mean()),
        math.sqrt(relative.max()),
        math.sqrt(squares.sum()),
        linf,
        means[0],
        math.sqrt(median / width),
        math.sqrt((width / norms).mean()) if median else 0.0,
        [Spread(-bounds[2 + side], bounds[side], means[1 + side]) for side in (0, 1)],
        not_finite,
        mismatches if tolerance else None,
        whole_numbers,
        aligned.partial,
    )


def first_mismatch(aligned: Aligned, tolerance: Tolerance) -> Mismatch | None:
    with np.errstate(all="ignore"):
        for start, first, second in blocks(aligned):
            if first.dtype.kind != "f":
                first, second = first.astype(np.float64), second.astype(np.float64)
            outside = tolerance.exceeded(first, second).reshape(-1)
            if outside[place := int(outside.argmax())]:
                index = [int(each) for each in np.unravel_index(start + place, aligned.shape)]
                if aligned.positions is not None:
                    index[0] = int(aligned.positions[index[0]])
                return Mismatch(index, float(first.flat[place]), float(second.flat[place]))
    return None
