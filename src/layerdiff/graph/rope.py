"""Rotary position embedding."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from layerdiff.graph.node import Context, Operation
from layerdiff.graph.operations import Positions, true_positions
from layerdiff.numerics.formats import Array

Pairing = Literal["halves", "adjacent"]


@dataclass(frozen=True)
class Rope(Operation):
    """Turns pair `i` of each head by `position * base ** (-2i / rotated) / divisors[i]`."""

    head_size: int
    base: float
    pairing: Pairing
    rotated: int
    """The number of leading values of each head that turn."""
    divisors: tuple[float, ...] = (1.0,)
    """One for each pair, or one for all."""
    positions: Positions = true_positions
    scaling: Callable[[Array], tuple[float, ...]] | None = field(default=None, compare=False)
    """The rule that gave the divisors from the unscaled frequencies, where they depend on those."""
    magnitude: float = 1.0
    """A factor on the cosines and sines: the attention factor of YaRN and LongRoPE."""
    long_divisors: tuple[float, ...] | None = None
    """LongRoPE's divisors for the calls that end past `short_length` tokens. Cached keys stay as they are."""
    short_length: int = 0

    @property
    def frequencies(self) -> Array:
        exponents = -np.arange(0, self.rotated, 2) / self.rotated
        result: Array = self.base**exponents / np.resize(self.divisors, len(exponents))
        return result

    @property
    def pairs(self) -> tuple[slice, slice]:
        """The first and the second members of the pairs, within a head."""
        if self.pairing == "halves":
            return slice(0, self.rotated // 2), slice(self.rotated // 2, self.rotated)
        return slice(0, self.rotated, 2), slice(1, self.rotated, 2)

    def angles(self, context: Context) -> Array:
        """`[lanes, rows, 1, pairs]`, in float64."""
        positions = self.positions(context.run)[context.rows, None]
        frequencies = context.rounding.frequencies(self.frequencies[None, None])
        if self.long_divisors:
            long = context.rounding.frequencies(replace(self, divisors=self.long_divisors).frequencies[None, None])
            frequencies = np.where(context.run.call_stop[context.rows, None] > self.short_length, long, frequencies)
        return context.rounding.at("angle", positions * frequencies)[:, :, None]

    def apply(self, context: Context, *inputs: Array) -> Array:
        rounding, angles = context.rounding, self.angles(context)
        cosine = rounding.at("table", (self.magnitude * np.cos(angles)).astype(np.float32))
        sine = rounding.at("table", (self.magnitude * np.sin(angles)).astype(np.float32))
        heads = inputs[0].reshape(*inputs[0].shape[:2], -1, self.head_size)
        first, second = self.pairs
        along = rounding.at("intermediate", heads)
        across = rounding.at("intermediate", heads)
        result = np.broadcast_to(heads, (max(len(along), len(cosine)), *heads.shape[1:])).copy()
        result[..., first] = along[..., first] * cosine - across[..., second] * sine
        result[..., second] = along[..., second] * cosine + across[..., first] * sine
        return result.reshape(*result.shape[:2], -1)


def halves_to_adjacent(width: int, head_size: int, rotated: int | None = None) -> Array:
    """The index `[width]` that reorders each head from the layout for halves to the one for adjacent pairs."""
    heads = np.arange(width).reshape(-1, head_size)
    heads[:, :rotated] = heads[:, :rotated].reshape(len(heads), 2, -1).swapaxes(1, 2).reshape(len(heads), -1)
    return heads.reshape(-1)
