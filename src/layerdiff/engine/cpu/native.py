"""Kernels, and the memory that they share with Python. Both are passed around as plain addresses.

No array object enters a kernel: counting references to one from several threads costs more than some stages do.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from layerdiff.engine.cpu.target import LINE
from layerdiff.engine.cpu.vectors import I64, Code, Value, emitted
from layerdiff.numerics.formats import Array

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}, "_nrt": False}
_SLAB = 64 << 20  # NumPy asks for huge pages for a block this large


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(**_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True})(function)


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


@cache
def kernel(function: Callable[..., None]) -> Any:
    """Compile a function of integers, or load it from Numba's cache. The result has `address` and `ctypes`."""
    # Numba watches only the function's own file, so the name that it caches by stands for the others too.
    function.__qualname__ = f"{function.__name__}_{_source_digest()}"
    signature = types.none(*[types.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, cache=True, **_OPTIONS)(function)


@emitted
def call(code: Code, address: Value, *arguments: Value) -> None:
    """Run the kernel at `address`."""
    function = address.pointer().to(ir.FunctionType(ir.VoidType(), [I64] * len(arguments)))
    code.builder.call(function, [each.raw for each in arguments])


def _viewer(kind: Any) -> Any:
    def resolve(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(kind))

        return kind(types.int64), generate

    return intrinsic(resolve)


floats_at = _viewer(types.CPointer(types.float32))
integers_at = _viewer(types.CPointer(types.int64))


def structure(*integers: str, **others: Any) -> tuple[np.dtype[Any], Any]:
    """A record type, and the function with which a kernel views an address as one."""
    dtype = np.dtype([*((name, np.int64) for name in integers), *others.items()], align=True)
    return dtype, _viewer(numba.from_dtype(dtype))


ROWS, _ = structure("address", "stride")


@inner
def row_at(rows: Any, index: int) -> int:
    address: int = rows.address + index * rows.stride
    return address


def padded(size: int, multiple: int) -> int:
    return size + -size % multiple


class Memory:
    """Owns all that kernels read and write, so that their addresses stay valid."""

    def __init__(self) -> None:
        self._slabs: list[Array] = []
        self._free = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        """An array that starts a cache line. The system gives it pages only as they are touched."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._slabs.append(np.zeros(max(padded(size, LINE), _SLAB) + LINE, np.uint8))
            self._free = self._slabs[-1][-self._slabs[-1].ctypes.data % LINE :]
        taken, self._free = self._free[:size], self._free[padded(size, LINE) :]
        array: Array = taken.view(dtype).reshape(shape)
        return array

    def rows(self, count: int, size: int) -> Array:
        """Float32 `[count, at least size bytes]`. An odd number of lines apart, rows fall into different cache sets."""
        return self.zeros((count, (padded(size, LINE) // LINE | 1) * LINE // 4))

    def place(self, values: Any, dtype: Any = np.float32, length: int = 0) -> int:
        """The address of a flat copy of `values`, with zeros after them up to `length`."""
        flat = np.asarray(values, dtype).reshape(-1)
        copy = self.zeros((max(len(flat), length),), dtype)
        copy[: len(flat)] = flat
        return copy.ctypes.data


def record(dtype: np.dtype[Any], **values: Any) -> Array:
    """A record with these fields set, and zeros in the others and for None. A `ROWS` field takes the array itself."""
    result = np.zeros((), dtype)
    for name, value in values.items():
        if dtype[name] == ROWS and value is not None:
            result[name] = value.ctypes.data, value.strides[0]
        elif value is not None:
            result[name] = value
    return result
