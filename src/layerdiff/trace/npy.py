"""NumPy's `.npy` format, in a file or inside another. Arrays of objects are refused, never unpickled."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from layerdiff.numerics.formats import STORAGE, Array, widen
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.trace import Record
from layerdiff.untrusted import parsing

_KIND = "an .npy file of plain numbers"
_LONGEST_HEADER = 10_000  # NumPy's own limit


@dataclass(frozen=True)
class NpyHeader:
    type: str | None
    """None for text."""
    shape: tuple[int, ...]
    size: int
    """Of the header, in bytes."""
    stored: np.dtype[Any]
    fortran: bool

    @property
    def plain(self) -> bool:
        """Whether the data is row-major and little-endian."""
        return not self.fortran and self.stored.isnative


def read_header(file: IO[bytes], file_size: int) -> NpyHeader:
    """NumPy would allocate whatever the header asks for before it reads, so the size is checked here."""
    length = file.read(2 if np.lib.format.read_magic(file) == (1, 0) else 4)
    text = file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
    shape, fortran, dtype = _parse_header(length, text)
    type_name = "bfloat16" if dtype == np.dtype("V2") else dtype.name  # NumPy saves bfloat16 as two opaque bytes
    if type_name not in STORAGE and dtype.kind not in "US":
        raise ValueError(f"it holds values of type {dtype}")
    if file.tell() + math.prod(shape) * dtype.itemsize > file_size:
        raise ValueError(f"an array of shape {list(shape)} does not fit in its {file_size:,} bytes")
    return NpyHeader(type_name if type_name in STORAGE else None, shape, file.tell(), dtype, fortran)


@lru_cache(256)
def _parse_header(length: bytes, text: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """It is slow, and the layers repeat their shapes."""
    parse = np.lib.format.read_array_header_1_0 if len(length) == 2 else np.lib.format.read_array_header_2_0
    return parse(io.BytesIO(length + text))


def read_values(file: IO[bytes], header: NpyHeader) -> Array:
    """From the file's start. NumPy's reader would parse the header again, which fails in threads on Python 3.11."""
    assert header.type
    count = math.prod(header.shape)
    flat = np.frombuffer(file.read(header.size + count * header.stored.itemsize), header.stored, count, header.size)
    return widen(np.asarray(flat.reshape(header.shape, order="F" if header.fortran else "C"), order="C"), header.type)


def read_npy(path: Path) -> list[Record]:
    def load() -> Array:
        with parsing(path, _KIND), path.open("rb") as file:
            return read_values(file, header)

    with parsing(path, _KIND), path.open("rb") as file:
        header = read_header(file, path.stat().st_size)
    if header.type is None:
        return []
    values = FileValues(path, header.size, header.type, header.shape)
    reader: Callable[[], Array] = values if header.plain else load
    return [Record(path.stem, header.type, header.shape, reader)]
