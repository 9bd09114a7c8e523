"""A tensor that stays in its file until it is asked for."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layerdiff.errors import InputError
from layerdiff.numerics.formats import STORAGE, Array, widen


@dataclass(frozen=True)
class StoredTensor:
    """`type` is a key of `STORAGE`, or the name of a GGUF block type such as `Q4_K`."""

    name: str
    type: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    size: int
    """In bytes."""
    block: int = 1
    """The number of values that share a scale."""

    def check_bounds(self, file_size: int) -> None:
        if self.offset + self.size > file_size:
            raise InputError(
                f"{self.path} is cut short: {self.name!r} ends at byte {self.offset + self.size:,} "
                f"of {file_size:,}. Copy or download the file again."
            )

    def raw(self, start: int = 0, stop: int | None = None) -> Array:
        """The bytes `[rows, bytes per row]` of a range of the first axis. A vector is one row."""
        rows = self.shape[0] if len(self.shape) > 1 else 1
        stop = rows if stop is None else min(stop, rows)
        row_size = self.size // max(rows, 1)
        # Read, not mapped: mapped pages would stay in memory after their layer is done.
        data = np.fromfile(self.path, np.uint8, (stop - start) * row_size, offset=self.offset + start * row_size)
        if len(data) < (stop - start) * row_size:
            raise InputError(f"{self.path} was cut short while it was read. Let what writes it finish first.")
        return data.reshape(stop - start, row_size)

    def decode(self, raw: Array) -> Array:
        """Values for the bytes that `raw` returned, floats as float32."""
        shape = (len(raw), *self.shape[1:]) if len(self.shape) > 1 else self.shape
        if self.type in STORAGE:
            return widen(raw.reshape(-1).view(STORAGE[self.type]), self.type).reshape(shape)
        import gguf

        try:
            # The library works on 16 rows at a time, and with short rows its overhead is half the time.
            rows = raw.reshape(len(raw) // math.gcd(len(raw), 16), -1) if 0 < raw.shape[1] < 2048 and len(raw) else raw
            return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.type]).reshape(shape)
        except (NotImplementedError, KeyError):
            raise InputError(
                f"{self.path}: {self.name!r} has type {self.type}, which the gguf package cannot dequantise. "
                "Upgrade that package, or use a file of another type."
            ) from None

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        """The values of a range of the first axis, floats as float32."""
        return self.decode(self.raw(start, stop))


def quantisation_spread(bits: float) -> float:
    """The typical relative error of a block type with this many bits for each weight.

    Each bit halves it. No quantiser beats 2^-bits on normal values, and ggml's come within 1.4 to 2.5 times that.
    """
    return float(2 * 2**-bits)


def plain_size(type_name: str, shape: tuple[int, ...]) -> int:
    """The bytes that a tensor of an unquantised type takes."""
    return math.prod(shape) * np.dtype(STORAGE[type_name]).itemsize
