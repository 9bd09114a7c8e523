"""The norm and the rotation of query and key heads."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from layerdiff.engine.cuda.functions import Scaling, load_vector, moments


class Turning(NamedTuple):
    """RoPE. The numbers are constants of the kernels."""

    table: Tensor
    """`[positions, 2, head size]`: the factors on each value and on the other member of its pair."""
    rotated: Any
    adjacent: Any
    short_length: Any
    long_row: Any
    """Where the table starts for the calls that end past `short_length`."""


class Side(NamedTuple):
    """Queries or keys."""

    norm: Scaling
    turning: Turning | None
    count: Any


@triton.jit
def _partners(side: Side, channels: tl.tensor) -> tl.tensor:
    if side.turning is None:
        return channels
    elif side.turning.adjacent:
        return channels ^ 1
    else:
        half: tl.constexpr = side.turning.rotated // 2
        return tl.where(channels < half, channels + half, tl.where(channels < 2 * half, channels - half, channels))


@triton.jit
def head_factors(
    side: Side, positions: tl.tensor, stop: tl.tensor, channels: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """What `prepared` multiplies each value and its partner by, and what it adds, in a call that ends at `stop`."""
    own, other, shift = 1.0, 0.0, 0.0
    if side.turning is not None:
        rows = positions + tl.where(stop > side.turning.short_length, side.turning.long_row, 0)
        places = side.turning.table + rows * (2 * size) + channels
        own = tl.load(places, mask=channels < size, other=0)
        other = tl.load(places + size, mask=channels < size, other=0)
    if side.norm.weight is not None:
        partners = _partners(side, channels)
        shift = own * load_vector(side.norm.bias, channels, size) + other * load_vector(side.norm.bias, partners, size)
        own *= load_vector(side.norm.weight, channels, size)
        other *= load_vector(side.norm.weight, partners, size)
    return own, other, shift


@triton.jit
def prepared(side: Side, factors: tl.tuple, heads: tl.tensor, channels: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """The heads that start at the addresses `heads`, after their norm and their rotation."""
    values = tl.load(heads + channels, mask=channels < size, other=0)
    partners = tl.load(heads + _partners(side, channels), mask=channels < size, other=0)
    if side.norm.weight is not None:
        mean, factor = moments(side.norm, values, channels < size, size)
        values, partners = (values - mean) * factor, (partners - mean) * factor
    return values * factors[0] + partners * factors[1] + factors[2]
