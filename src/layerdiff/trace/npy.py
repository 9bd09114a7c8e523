"""NumPy's `.npy` format, in a file or inside another. Arrays of objects are refused, never unpickled."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from layerdiff.errors import InputError
from layerdiff.numerics.formats import STORAGE, Array, widen
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.trace import Record

NPY_DAMAGE = (ValueError, EOFError, SyntaxError, TokenError)


@dataclass(frozen=True)
class NpyHeader:
    type: str | None
    """None for text."""
    shape: tuple[int, ...]
    size: int
    """Of the header, in bytes."""
    plain: bool
    """The data is row-major and little-endian."""


def read_header(file: IO[bytes]) -> NpyHeader:
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    type_name = "bfloat16" if dtype == np.dtype("V2") else dtype.name  # NumPy saves bfloat16 as two opaque bytes
    if type_name not in STORAGE and dtype.kind not in "US":
        raise ValueError(f"it holds values of type {dtype}")
    return NpyHeader(type_name if type_name in STORAGE else None, shape, file.tell(), not fortran and dtype.isnative)


def read_values(file: IO[bytes], type_name: str) -> Array:
    return widen(np.asarray(np.lib.format.read_array(file, allow_pickle=False), order="C"), type_name)


def read_npy(path: Path) -> list[Record]:
    def load() -> Array:
        with path.open("rb") as file:
            return read_values(file, values.type)

    try:
        with path.open("rb") as file:
            header = read_header(file)
    except NPY_DAMAGE as error:
        raise InputError(f"{path} is not an .npy file of plain numbers ({error}). Write it again.") from None
    if header.type is None:
        return []
    values = FileValues(path, header.size, header.type, header.shape)
    if values.end > path.stat().st_size:
        raise InputError(f"{path} is cut short. Write it again, or remove it to check the rest.")
    reader: Callable[[], Array] = values if header.plain else load
    return [Record(path.stem, header.type, header.shape, reader)]
