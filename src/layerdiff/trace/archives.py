"""Reads traces that are named arrays: `.npz` and `.safetensors` files, and mappings in memory."""

import zipfile
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.errors import InputError
from layerdiff.numerics.formats import STORAGE, Array, widen
from layerdiff.trace.arrays import to_stored
from layerdiff.trace.trace import Record, Trace
from layerdiff.weights.safetensors_file import read_safetensors

_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, NotImplementedError, RuntimeError)


def read_mapping(arrays: Mapping[str, Any]) -> Trace:
    records = []
    for name, array in arrays.items():
        stored, type_name = to_stored(array)
        records.append(Record(name, type_name, stored.shape, partial(widen, stored, type_name)))
    return Trace("the arrays", records)


def read_safetensors_trace(path: Path) -> Trace:
    tensors = read_safetensors(path).values()
    return Trace(str(path), [Record(each.name, each.type, each.shape, each.read) for each in tensors])


def read_npz(path: Path) -> Trace:
    def damaged(error: Exception) -> InputError:
        return InputError(f"{path} is cut short or is not an .npz file of plain arrays ({error}). Write it again.")

    def load(member: str, type_name: str) -> Array:
        try:
            with archive.open(member) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        except _DAMAGE as error:
            raise damaged(error) from None
        return widen(np.ascontiguousarray(array), type_name)

    records = []
    try:
        archive = zipfile.ZipFile(path)
        for member in archive.namelist():
            with archive.open(member) as file:
                old = np.lib.format.read_magic(file) == (1, 0)
                shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
                    file
                )
            # NumPy saves bfloat16 as two opaque bytes.
            type_name = "bfloat16" if dtype == np.dtype("V2") else dtype.name
            if type_name in STORAGE:
                records.append(Record(member.removesuffix(".npy"), type_name, shape, partial(load, member, type_name)))
            elif dtype.kind not in "US":
                raise ValueError(f"{member} has type {dtype}")
    except _DAMAGE as error:
        raise damaged(error) from None
    return Trace(str(path), records)
