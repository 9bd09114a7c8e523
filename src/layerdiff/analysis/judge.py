"""Weighs the error of one tensor against its predicted noise.

Each error is divided by the noise of its own value, so a huge outlier neither hides the other values nor alarms. The
limits are in units of that noise and follow from statistics alone: the fewer independent errors a mean has, the
further chance can carry it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.numerics.formats import Array

SETTLED_LIMIT = 2.0
"""For a mean of so many errors that chance plays no part."""
LINE_LIMIT = 6.0
"""For a row or a channel, whose errors may all stem from one rounding."""
VALUE_LIMIT = 12.0
"""For a single value, among millions with heavy tails."""
_GAIN_LIMIT = 2.0**-7
"""For a factor on all of one operation's result: two constants, each rounded to bfloat16 in the worst way."""
_TINY = np.float32(1e-30)
_HUGE = np.float32(1e12)


def whole_limit(rows: int) -> float:
    """For a whole tensor. Rows round independently."""
    return SETTLED_LIMIT + 4.0 / float(np.sqrt(rows))


@dataclass(frozen=True)
class Yardstick:
    """The noise that rounding explains in each value."""

    expected: Array
    """`[rows, columns]`"""
    spread: Array
    """`[rows, columns]`, the standard deviation."""
    norms: Array
    """`[rows]`, the L2 norm of what is expected; 1 for a row of zeros, whose error is then absolute."""
    row_noise: Array
    """`[rows]`, relative L2."""


@dataclass(frozen=True)
class Comparison:
    """Ratios are RMS error in units of noise."""

    error: float
    noise: float
    ratio: float
    excess: float
    """The worst ratio over its limit. Above 1 fails."""
    row_ratios: Array
    channel_ratios: Array
    bad_rows: Array
    """A mask over the rows. If the tensor fails, some are set."""
    bad_channels: Array
    judged: bool
    l2: float
    linf: float
    minimum: float
    maximum: float
    mean: float

    @property
    def fails(self) -> bool:
        return self.excess > 1


def row_scale(expected: Array) -> Array:
    """A size `[rows, 1]` to divide by, so that squares stay within float32: the row's L2 norm, where it has one."""
    scale: Array = np.sqrt(np.vecdot(expected, expected))[:, None]
    if not (scale.min() > 1e-15 and scale.max() < np.inf):
        finite = np.nan_to_num(expected, posinf=0, neginf=0).astype(np.float64)
        scale = np.linalg.norm(finite, axis=1, keepdims=True)
        scale = np.where(scale > _TINY, scale, 1).clip(max=1e38).astype(np.float32)
    return scale


def make_yardstick(lanes: Array, storage: tuple[float, float], judged: Array | None) -> Yardstick:
    """From the exact lane and its draws. Each value's own rounding is added, and its row and its channel are pooled."""
    expected, scale = lanes[0], row_scale(lanes[0])
    rows, columns = expected.shape
    distance = lanes[1:] - expected
    distance *= 1 / (scale * np.float32(np.sqrt(max(len(distance), 1))))
    variance = np.einsum("sij,sij->ij", distance, distance)
    relative, absolute = storage
    own = expected * (np.float32(relative) / scale)
    own *= own
    variance += own
    if absolute:
        variance += np.square(np.float32(absolute) / scale)
    if judged is not None:
        variance *= judged
    row_energy = variance @ np.ones(columns, np.float32)
    if not np.isfinite(row_energy.sum()):
        variance[~np.isfinite(variance)] = 0
        row_energy = variance.sum(axis=1)
    profile = np.float32(columns / rows) / (row_energy + _TINY) @ variance
    # With few rows, a channel's own draws can all be small by chance.
    sample = np.sort(profile[:: columns // 128 + 1])
    profile = np.maximum(profile, max(sample[len(sample) // 2], 0.05))
    counts = columns if judged is None else np.maximum(judged.sum(axis=1), 1)
    spread = np.multiply((variance @ (1 / profile) / counts).astype(np.float32)[:, None], profile, out=own)
    np.maximum(spread, variance, out=spread)
    np.sqrt(spread, out=spread)
    spread *= scale
    spread += _TINY
    norms = scale[:, 0] if judged is None else row_scale(np.where(judged, expected, 0))[:, 0]
    return Yardstick(expected, spread, norms, np.sqrt(row_energy) * scale[:, 0] / norms)


def whitened(observed: Array, expected: Array, spread: Array) -> Array:
    """Error in units of noise, for `expected` with any leading axes. NaN on one side only is a huge error."""
    with np.errstate(all="ignore"):
        ratios: Array = expected - observed
        ratios /= spread
        if not max(ratios.max(initial=0), -ratios.min(initial=0)) < _HUGE:
            ratios = np.fmax(np.fmin(ratios, _HUGE), -_HUGE)
            ratios[~np.isfinite(observed) & ~np.isfinite(expected)] = 0
    return ratios


@dataclass(frozen=True)
class Tally:
    """Sums over some rows of a tensor. Squares are of errors in units of noise."""

    row_squares: Array
    row_counts: Array
    row_errors: Array
    """Relative L2."""
    row_noise: Array
    row_gains: Array
    """The part of the error that only scales the row."""
    bad_rows: Array
    channel_squares: Array
    channel_counts: Array
    bad_squares: Array
    """For each channel, over the bad rows."""
    bad_peaks: Array
    peak: float
    l2: float
    linf: float
    minimum: float
    maximum: float
    total: float


def tally(observed: Array, yardstick: Yardstick, judged: Array | None = None) -> Tally:
    """Weigh `observed` `[rows, columns]`, or its `judged` values."""
    rows, columns = observed.shape
    squares = whitened(observed, yardstick.expected, yardstick.spread)
    squares *= squares
    difference = observed - yardstick.expected
    values = observed
    row_counts, channel_counts = np.full(rows, columns), np.full(columns, rows)
    if judged is not None:
        squares *= judged
        difference[~judged] = 0
        values = observed[judged]
        row_counts, channel_counts = judged.sum(axis=1), judged.sum(axis=0)
    row_squares, row_peaks = squares @ np.ones(columns, np.float32), squares.max(axis=1)
    bad_rows = (row_squares > SETTLED_LIMIT**2 * np.maximum(row_counts, 1)) | (row_peaks > LINE_LIMIT**2)
    bad = squares[bad_rows]
    linf = float(np.maximum(difference.max(), -difference.min()))
    difference *= 1 / yardstick.norms[:, None]
    row_errors = np.sqrt(np.vecdot(difference, difference)).astype(np.float64)
    return Tally(
        row_squares=row_squares,
        row_counts=row_counts,
        row_errors=row_errors,
        row_noise=yardstick.row_noise,
        row_gains=np.vecdot(difference, yardstick.expected) / yardstick.norms,
        bad_rows=bad_rows,
        channel_squares=np.ones(rows, np.float32) @ squares,
        channel_counts=channel_counts,
        bad_squares=bad.sum(axis=0),
        bad_peaks=bad.max(axis=0, initial=0),
        peak=float(row_peaks.max()),
        l2=float(np.linalg.norm(row_errors * yardstick.norms)),
        linf=linf,
        minimum=float(values.min(initial=np.inf)),
        maximum=float(values.max(initial=-np.inf)),
        total=float(values.sum()),
    )


def add_tallies(first: Tally, second: Tally) -> Tally:
    """The tally of the rows of both."""
    joins: dict[Callable[..., Any], tuple[str, ...]] = {
        np.append: ("row_squares", "row_counts", "row_errors", "row_noise", "row_gains", "bad_rows"),
        np.add: ("channel_squares", "channel_counts", "bad_squares", "total"),
        np.maximum: ("bad_peaks", "peak", "linf", "maximum"),
        np.minimum: ("minimum",),
        np.hypot: ("l2",),
    }
    return Tally(
        **{name: join(vars(first)[name], vars(second)[name]) for join, names in joins.items() for name in names}
    )


def compare(sums: Tally, tokens: int = 0) -> Comparison:
    """Judge a whole tensor. If one operation made it from captured values, give its number of distinct `tokens`."""
    count = int(sums.row_counts.sum())
    row_ratios = np.sqrt(sums.row_squares / np.maximum(sums.row_counts, 1))
    channel_ratios = np.sqrt(sums.channel_squares / np.maximum(sums.channel_counts, 1))
    ratio = float(np.sqrt(sums.row_squares.sum() / max(count, 1)))
    # With one row, a channel is a single value.
    channel_limit = LINE_LIMIT + (VALUE_LIMIT - LINE_LIMIT) / sums.channel_counts.clip(1)
    excess = max(
        ratio / whole_limit(len(row_ratios)),
        float(row_ratios.max()) / LINE_LIMIT,
        float((channel_ratios / channel_limit).max()),
        float(np.sqrt(sums.peak)) / VALUE_LIMIT,
    )
    bad_rows, bad_channels = sums.bad_rows & (excess > 1), np.zeros(len(channel_ratios), bool)
    if excess > 1:
        bad_channels = np.sqrt(sums.bad_squares / bad_rows.sum()) > whole_limit(int(bad_rows.sum()))
        if not bad_channels.any():
            bad_channels = sums.bad_peaks > LINE_LIMIT**2
        bad_rows = _without_chance(bad_rows, row_ratios)
    # A wrong factor errs the same way in every value, so it shows well below the size of any one value's noise.
    noise = _root_mean_square(sums.row_noise)
    gain = abs(float(sums.row_gains.mean())) / max(_GAIN_LIMIT, noise * (1 + 4 / tokens**0.5)) if tokens else 0
    if gain > 1 >= excess:
        excess, bad_rows, bad_channels = gain, np.ones_like(bad_rows), np.ones_like(bad_channels)
    return Comparison(
        error=_root_mean_square(sums.row_errors),
        noise=noise,
        ratio=ratio,
        excess=excess,
        row_ratios=row_ratios,
        channel_ratios=channel_ratios,
        bad_rows=bad_rows,
        bad_channels=bad_channels,
        judged=bool(count),
        l2=float(sums.l2),
        linf=float(sums.linf),
        minimum=float(sums.minimum) if count else np.nan,
        maximum=float(sums.maximum) if count else np.nan,
        mean=float(sums.total) / count if count else np.nan,
    )


def _without_chance(bad_rows: Array, ratios: Array) -> Array:
    """Beside rows that are far off, a few faint ones among many that agree are what any healthy tensor has."""
    clear = ratios > 3 * LINE_LIMIT
    runs = np.cumsum(~bad_rows)
    stray = bad_rows & ~np.isin(runs, runs[clear])
    if stray.any() and clear.any() and 3 * stray.sum() < (~clear).sum():
        stray &= ratios < np.median(ratios[clear]) / 10
        return bad_rows & ~stray
    return bad_rows


def _root_mean_square(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64)) / np.sqrt(len(values)))
