"""How llama.cpp rounds, read off the operations that a trace shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from layerdiff.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Q8_0, Array, BlockFormat, Format
from layerdiff.numerics.precision import Precision

CACHE_FORMATS: dict[str, Format | BlockFormat] = {
    "f32": FLOAT32,
    "f16": FLOAT16,
    "bf16": BFLOAT16,
    "q8_0": Q8_0,
    # The symmetric types lack their topmost step, so one level fewer is what they guarantee.
    "q5_0": BlockFormat("q5_0", 32, 15),
    "q5_1": BlockFormat("q5_1", 32, 15),
    "q4_0": BlockFormat("q4_0", 32, 7),
    "q4_1": BlockFormat("q4_1", 32, 7),
    "iq4_nl": BlockFormat("iq4_nl", 32, 7),
}


@cache
def _hadamard(size: int) -> Array:
    index = np.arange(size)
    matrix: Array = np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1) / math.sqrt(size)
    return matrix.astype(np.float32)


def rotate(values: Array, size: int) -> Array:
    """The Hadamard transform of each `size` values along the last axis. It is its own inverse."""
    rotated: Array = values.reshape(-1, size) @ _hadamard(size)
    return rotated.reshape(values.shape)


@dataclass(frozen=True)
class RotatedFormat(BlockFormat):
    """Quantised after a rotation, which spreads the error of an outlier over all the channels of its head."""

    rotation: int

    def round(self, values: Array, stretch: Array | float = 1.0) -> Array:
        if values.shape[-1] % self.rotation:
            return super().round(values, stretch)
        return rotate(super().round(rotate(values, self.rotation), stretch), self.rotation)


def precision_of(operations: set[str], cache_types: Sequence[str], rotation: int, on_device: bool) -> Precision:
    """`cache_types` are those of the keys and the values; `rotation` is 0 where the cache is not rotated."""
    keys, values = (CACHE_FORMATS[name] for name in cache_types)
    flash = "FLASH_ATTN_EXT" in operations

    def rotated(number_format: Format | BlockFormat) -> Format | BlockFormat:
        if rotation and isinstance(number_format, BlockFormat):
            return RotatedFormat(number_format.name, number_format.block, number_format.levels, rotation)
        return number_format

    precision = Precision(FLOAT32, operands_follow_weights=True, quantised_operands=True)
    precision = precision.allowing({"cache": rotated(keys)}).allowing({"cache": rotated(values)})
    # A product casts its other operand to suit the cache, as it does to suit a weight.
    precision = precision.allowing({"query": rotated(Q8_0) if isinstance(keys, BlockFormat) else keys})
    if flash:
        # It narrows a float32 cache, and sums float16 values in float16.
        precision = precision.allowing({"cache": FLOAT16, "query": FLOAT16, "probability": FLOAT16})
        if values in (FLOAT16, FLOAT32):
            precision = precision.allowing({"mix_sum": FLOAT16})
    elif isinstance(values, Format):
        precision = precision.allowing({"probability": values})
    if any("GELU" in operation or "GEGLU" in operation for operation in operations):
        precision = precision.allowing({"activation": FLOAT16})  # the CPU looks it up in a float16 table
    if on_device:
        # The GPU backends multiply tiles of float16 or TF32, and may keep the sums in float16.
        precision = precision.allowing(dict.fromkeys(("operand", "weight", "partial_sum", "mix_sum"), FLOAT16))
        precision = precision.allowing(dict.fromkeys(("query", "probability"), FLOAT16))
    return precision
