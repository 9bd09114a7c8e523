"""The rounding points of the reference operations: exact by default, or noisy as an engine is.

Values are `[lanes, ...]`. Under `Noise`, lane 0 stays exact and each other lane gets its own random errors of the
size that rounding makes. Random errors, unlike one imitation of one engine, do not depend on where an engine rounds,
and several draws say how far the result can move.
"""

import math
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from layerdiff.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Q8_0, Array, BlockFormat, Format
from layerdiff.numerics.precision import Point, Precision

_POOL = 1 << 18
_SMALLEST_SPREAD = 2.0**-23  # float32 cannot hold a smaller relative change
_FAST_SINE_ERROR = 2.0**-22  # CUDA promises 2 ** -21.4 at worst
_CASTS = ("operand", "query", "cache", "probability")  # of values that are in the working type already
_WEIGHT_FORMATS = {"float16": FLOAT16, "bfloat16": BFLOAT16}


class Rounding:
    """No rounding beyond that of float32 arithmetic."""

    samples = 0
    """The number of lanes after the exact one."""

    def at(self, point: Point, values: Array) -> Array:
        """`values` after the rounding at `point`."""
        return values

    def operand(self, values: Array, weight_type: str, weight_block: int) -> Array:
        """Activations `[lanes, rows, terms]` that carry all the error that the terms of a product get."""
        return self.at("operand", values)

    def terms(self, point: Point, values: Array, count: int) -> Array:
        """One factor of the terms of a sum of `count` terms, or that sum, with the error of summing."""
        return values

    def least_share(self, point: Point) -> float:
        """The share of a running sum below which a term may be lost, if the sum is narrower than float32."""
        return 0.0

    def positive_sum(self, terms: Array) -> Array:
        """The sum over the last axis, which is kept."""
        total: Array = terms.sum(axis=-1, keepdims=True)
        return total

    def moved(self, values: Array, distances: Array) -> Array:
        """Values of which the engine may have used others, each that far away."""
        return values

    def gated(self, result: Array, values: Array) -> Array:
        """`result` is `values` times a gate between 0 and 1, such as their sigmoid."""
        return result

    def frequencies(self, frequencies: Array) -> Array:
        """RoPE frequencies `[lanes, 1, pairs]`, in float64."""
        return self.at("frequency", frequencies)

    def stored(self, values: Array, number_format: Format, step: float = 0.0) -> Array:
        """Values that were stored in `number_format`, or printed to a multiple of `step`."""
        return values

    def from_cache(self, values: Array, number_format: Format) -> Array:
        """A cache that was captured in `number_format`, as the products of attention read it."""
        return values

    def spread(self, values: Array) -> Array | None:
        """How far rounding has moved each of the values, `[rows, width]`. None where lanes are not draws."""
        return None


EXACT = Rounding()


@cache
def _signs() -> Array:
    bits = np.unpackbits(np.frombuffer(np.random.default_rng(0).bytes(_POOL // 8), np.uint8))
    signs: Array = bits.astype(np.float32) * 2 - 1
    return signs


@lru_cache(maxsize=32)
def _factors(spread: float, shrink: float) -> Array:
    factors: Array = np.float32(1 - shrink) + np.float32(spread) * _signs()
    return factors


class Noise(Rounding):
    """Draws `samples` runs of an engine that rounds wherever `precision` allows."""

    def __init__(self, precision: Precision, samples: int, seed: int = 0) -> None:
        self.precision = precision
        self.samples = samples
        self._random = np.random.default_rng(seed)

    def at(self, point: Point, values: Array) -> Array:
        number_format = self.precision.at(point)
        if isinstance(number_format, BlockFormat):
            return self._quantise(values, number_format)
        if point in _CASTS and number_format == self.precision.working:
            return values
        noisy = self._jitter(values, number_format.spread, number_format.shrink)
        if point == "table":  # a GPU's fast sine is off by as much near zero as anywhere else
            noisy += np.sign(noisy - values) * np.float32(_FAST_SINE_ERROR)
        return noisy

    def operand(self, values: Array, weight_type: str, weight_block: int) -> Array:
        # A term is a product, so a relative error in the weight or the sum is one in the activation.
        precision = self.precision
        stored = _WEIGHT_FORMATS.get(weight_type, FLOAT32)
        operand = max(precision.at("operand").spread, stored.spread * precision.operands_follow_weights)
        operand *= operand > precision.working.spread
        cast = precision.at("weight").spread
        cast *= cast > stored.spread
        if weight_block > 1 and precision.quantised_operands:
            values = self._quantise(values, replace(Q8_0, block=max(weight_block, precision.operand_block)))
        shrink = precision.at("operand").shrink + precision.at("weight").shrink
        return self._jitter(values, math.hypot(operand, cast, self._summing("partial_sum", values.shape[-1])), shrink)

    def terms(self, point: Point, values: Array, count: int) -> Array:
        return self._jitter(values, self._summing(point, count))

    def least_share(self, point: Point) -> float:
        number_format = self.precision.at(point)
        return 2.0**-number_format.bits if isinstance(number_format, Format) and number_format != FLOAT32 else 0.0

    def positive_sum(self, terms: Array) -> Array:
        total = super().positive_sum(terms)
        # A running sum swallows terms below half its last bit, and those errors add up instead of cancelling.
        shares = terms[:1] / np.maximum(total[:1], np.finfo(np.float32).tiny)  # a padding token can be all zeros
        swallowed = (shares * (shares < 2.0**-23)).sum(axis=-1, keepdims=True)
        spread = swallowed / 2 + max(FLOAT32.spread * math.sqrt(terms.shape[-1]), _SMALLEST_SPREAD)
        return self._add(total, total[:1] * spread)

    def moved(self, values: Array, distances: Array) -> Array:
        return self._add(values, distances)

    def gated(self, result: Array, values: Array) -> Array:
        # Libraries work the gate out as a half plus an odd function, so even a tiny one is off by a half's last bit.
        return self._add(result, values[:1] * np.float32(2.0**-24)) if self.precision.working == FLOAT32 else result

    def frequencies(self, frequencies: Array) -> Array:
        # Engines get them by pow, by exp and log, or by repeated multiplication, whose error grows with the pair.
        roundings = 1 + np.arange(frequencies.shape[-1]) / 2 + np.abs(np.log(np.abs(frequencies) + 1e-30))
        return self._add(frequencies, frequencies * roundings * 2.0**-24)

    def stored(self, values: Array, number_format: Format, step: float = 0.0) -> Array:
        relative, absolute = self.storage_error(number_format, step)
        values = self._jitter(values, relative)
        return self._add(values, np.float32(absolute)) if absolute else values

    def from_cache(self, values: Array, number_format: Format) -> Array:
        # Tensor cores cast what they read. Each key then errs by itself, so the softmax does not cancel it.
        read = self.precision.at("cache")
        return self.at("cache", values) if isinstance(read, Format) and read.bits < number_format.bits else values

    def spread(self, values: Array) -> Array | None:
        # A value's own few draws can all be small by chance, so its row's and its own rounding set a floor.
        variance = np.square(values[1:] - values[0]).mean(axis=0)
        floor = variance.mean(axis=-1, keepdims=True) + np.square(self.precision.working.spread * values[0])
        spread: Array = np.sqrt(np.maximum(variance, floor))
        return spread

    def storage_error(self, number_format: Format, step: float) -> tuple[float, float]:
        """The relative and the absolute standard deviation that storing or printing adds."""
        working = self.precision.working
        relative = max(number_format.spread, working.spread, _SMALLEST_SPREAD)
        return relative, max(step, number_format.smallest, working.smallest) / math.sqrt(12)

    def _summing(self, point: Point, count: int) -> float:
        """Relative error of a sum taken term by term, the worst order in use."""
        narrow = self.precision.at(point)
        roundings = count / self.precision.tile if point == "partial_sum" else count
        return math.hypot(FLOAT32.spread * math.sqrt(count / 2), narrow.spread * math.sqrt(1 + roundings / 2))

    def _jitter(self, values: Array, spread: float, shrink: float = 0.0) -> Array:
        """Multiply by 1 − `shrink` ± `spread`. Random signs alone estimate a variance from the fewest draws."""
        # Few distinct spreads keep the table of factors small.
        spread = max(2.0 ** (round(8 * math.log2(spread)) / 8), _SMALLEST_SPREAD)
        return self._combine(np.multiply, values, _factors(spread, shrink))

    def _add(self, values: Array, size: Array | np.float32) -> Array:
        signs = self._combine(np.multiply, np.ones((1, *values.shape[1:]), np.float32, like=values), _signs())
        signs[0] = 0
        noisy: Array = values + signs * size
        return noisy

    def _combine(self, function: np.ufunc, values: Array, pool: Array) -> Array:
        result = np.empty((self.samples + 1, *values.shape[1:]), values.dtype)
        result[0] = values[0]
        size = result[0].size
        source, target = values.reshape(len(values), size), result.reshape(len(result), size)
        for start in range(0, size, _POOL // 2):
            stop = min(start + _POOL // 2, size)
            for lane, offset in enumerate(self._random.integers(_POOL // 2, size=self.samples).tolist(), 1):
                draws = pool[offset : offset + stop - start]
                function(source[lane % len(source), start:stop], draws, out=target[lane, start:stop])
        return result

    def _quantise(self, values: Array, number_format: BlockFormat) -> Array:
        # Real rounding, because flushing a block's small values to zero is not a random error.
        stretch = self._random.uniform(0.9, 1.2, (self.samples,) + (1,) * values.ndim).astype(np.float32)
        return np.concatenate([values[:1], number_format.round(values[-self.samples :], stretch)])
