"""Turns the arrays of other libraries into NumPy arrays, without importing those libraries."""

import sys
from functools import cache
from typing import Any

import numpy as np

from layerdiff.errors import InputError
from layerdiff.numerics.formats import STORAGE, Array

# Both are slow enough to show in a decode step, which records hundreds of small tensors.
_type_name = cache(str)


@cache
def _libraries_of(kind: type) -> set[str]:
    return {each.__module__.partition(".")[0] for each in kind.__mro__}


def to_stored(array: Any) -> tuple[Array, str]:
    """The elements in row-major order, and their type's name. bfloat16 comes as uint16. Memory may be shared."""
    libraries = _libraries_of(array.__class__)
    narrow = _type_name(getattr(array, "dtype", "")).endswith("bfloat16")
    if "torch" in libraries:
        array = array.detach().cpu()
        array = (array.view(sys.modules["torch"].int16) if narrow else array).numpy()
    elif "mlx" in libraries and narrow:
        array = array.view(sys.modules["mlx.core"].uint16)
    elif "tinygrad" in libraries:
        array = (array.bitcast("uint16") if narrow else array).numpy()
    values = np.asarray(array, order="C")
    if narrow:
        return values.view(np.uint16), "bfloat16"
    type_name = _type_name(values.dtype.newbyteorder("="))
    if type_name not in STORAGE:
        raise InputError(f"Cannot record values of type {values.dtype}. Convert them to float32 first.")
    return values.astype(STORAGE[type_name], copy=False), type_name
