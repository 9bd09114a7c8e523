"""Floating-point and block-quantised number formats."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from layerdiff.errors import InputError

Array = NDArray[Any]


@dataclass(frozen=True)
class Format:
    """A floating-point format with `bits` significant bits, the implicit one included."""

    name: str
    bits: int
    largest: float = float(np.finfo(np.float32).max)
    smallest: float = 0.0
    """The spacing of subnormal values, where it is wide enough to matter."""

    @property
    def spread(self) -> float:
        """Standard deviation of the relative error of one rounding, for log-uniform values."""
        return 0.43 * 2.0**-self.bits

    @property
    def shrink(self) -> float:
        """The share of its size that a value loses on average. It adds up along a chain, where random errors cancel."""
        return 0.0

    def round(self, values: Array) -> Array:
        """The nearest values of this format (ties to even), as float32."""
        values = values.astype(np.float32, copy=False)
        if self.bits >= 24:
            return values
        dropped = 24 - self.bits
        raw = values.view(np.int32)
        raw = (raw + ((raw >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped << dropped
        rounded: Array = np.where(np.isnan(values), values, raw.view(np.float32))
        if self.smallest:
            size = np.abs(rounded)
            subnormal = size < self.smallest * 2.0 ** (self.bits - 1)
            rounded[subnormal] = np.rint(values[subnormal] / self.smallest) * self.smallest
            rounded[size > self.largest] *= np.inf
        return rounded

    def holds(self, values: Array) -> bool:
        """Whether every one of the float32 `values` has no more significant bits than this format."""
        return not int(np.bitwise_or.reduce(values.view(np.uint32), axis=None)) & ((1 << (24 - self.bits)) - 1)


@dataclass(frozen=True)
class Truncated(Format):
    """A format that is reached by dropping bits."""

    @property
    def shrink(self) -> float:
        return 2.0 ** (-1 - self.bits) / math.log(2)

    @property
    def spread(self) -> float:
        return math.hypot(super().spread, self.shrink)

    def round(self, values: Array) -> Array:
        """With the mean loss restored: any fault that shrinks values a little would resemble that."""
        dropped = 24 - self.bits
        cut = (values.astype(np.float32, copy=False).view(np.int32) >> dropped << dropped).view(np.float32)
        restored: Array = cut * np.float32(1 + self.shrink)
        return restored


@dataclass(frozen=True)
class BlockFormat:
    """Signed integers up to `levels`, with one scale for each `block` values along the last axis."""

    name: str
    block: int
    levels: int
    shrink: ClassVar[float] = 0.0

    @property
    def spread(self) -> float:
        """Typical relative error, for normally distributed values."""
        return 0.7 / self.levels

    def round(self, values: Array, stretch: Array | float = 1.0) -> Array:
        """Quantise and restore. `stretch` widens the steps, which gives another draw of the same error."""
        block = self.block if values.shape[-1] % self.block == 0 else values.shape[-1]
        blocks = values.reshape(*values.shape[:-1], -1, block)
        step = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True) / self.levels, 1e-30) * stretch
        restored: Array = np.rint(blocks / step) * step
        return restored.reshape(*restored.shape[:-2], -1)


FLOAT32 = Format("float32", 24)
TF32 = Format("tf32", 11)
TRUNCATED_TF32 = Truncated("tf32", 11)  # as tensor cores read float32 that nobody converted, which Triton allows
FLOAT16 = Format("float16", 11, 65504.0, 2.0**-24)
BFLOAT16 = Format("bfloat16", 8)
FLOAT8_E4M3 = Format("float8_e4m3", 4, 448.0, 2.0**-9)
FLOAT8_E5M2 = Format("float8_e5m2", 3, 57344.0, 2.0**-16)
Q8_0 = BlockFormat("q8_0", 32, 127)

_SPELLINGS = {
    FLOAT32: ("float32", "f32", "fp32"),
    TF32: ("tf32",),
    FLOAT16: ("float16", "f16", "fp16", "half"),
    BFLOAT16: ("bfloat16", "bf16"),
}

STORAGE = {
    "float64": "<f8",
    "float32": "<f4",
    "float16": "<f2",
    "bfloat16": "<u2",
    "int64": "<i8",
    "int32": "<i4",
    "int16": "<i2",
    "int8": "i1",
    "uint64": "<u8",
    "uint32": "<u4",
    "uint16": "<u2",
    "uint8": "u1",
    "bool": "?",
}
"""The NumPy type that holds the bytes of each element type."""


def format_named(name: str) -> Format:
    """The format that a user means by `name`."""
    for number_format, spellings in _SPELLINGS.items():
        if name.lower() in spellings:
            return number_format
    raise InputError(f"Unknown precision {name!r}. Use float32, tf32, float16 or bfloat16.")


def widen(stored: Array, type_name: str) -> Array:
    """Stored elements as float32; integers stay as they are."""
    if type_name == "bfloat16":
        # A shift is exact, and spares the half second that importing ml_dtypes takes.
        shifted: Array = np.left_shift(stored.view(np.uint16), 16, dtype=np.uint32)
        return shifted.view(np.float32)
    if stored.dtype.kind != "f" or stored.dtype == np.float32:
        return stored
    with np.errstate(over="ignore"):
        return stored.astype(np.float32, copy=False)


def narrowest_format(values: Array) -> Format:
    """The narrowest of the usual formats that holds all the float32 `values`."""
    return next((each for each in (BFLOAT16, FLOAT16) if each.holds(values)), FLOAT32)
