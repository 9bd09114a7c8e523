"""A NumPy array whose values lie on the card.

NumPy hands it every function that it meets. Those in `functions` run on the card, with NumPy's result types. Any
other runs on a copy on the host, so a fault that is written for NumPy always works, at worst slowly. A sum or a
product that gives a vector or a number goes to the host, where it is about to be looked at.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from layerdiff.card.functions import FUNCTIONS, METHODS, NUMPY_TYPES, SUMMING, TORCH_TYPES, UFUNCS, Operands, takes
from layerdiff.numerics.formats import Array

_BACKWARDS = slice(None, None, -1)
_WRITING_METHODS = {"fill", "partition", "put", "sort"}
_WRITING_FUNCTIONS = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}


class CardArray(NDArrayOperatorsMixin):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return NUMPY_TYPES[self.tensor.dtype]

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "CardArray":
        return CardArray(self.tensor.permute(*range(self.ndim)[::-1]))

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy(), dtype)

    def __getitem__(self, key: Any) -> Any:
        if (index := self._index(key)) is not None:
            return _result(self.tensor[index])
        *leading, last = key if isinstance(key, tuple) else (key,)
        if isinstance(last, slice) and last == _BACKWARDS and all(map(_is_whole, leading)):
            return CardArray(self.tensor.flip(-1 if ... in leading else len(leading)))
        return _on_host(np.ndarray.__getitem__, (self, key), {})

    def __setitem__(self, key: Any, values: Any) -> None:
        index = self._index(key)
        if index is None:
            _on_host(np.ndarray.__setitem__, (self, key, values), {}, changed=self)
        else:
            source = _operands(self.tensor.device)(_unwrapped(values), self.dtype)
            overlaps = source.untyped_storage().data_ptr() == self.tensor.untyped_storage().data_ptr()
            self.tensor[index] = source.clone() if overlaps else source

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        types = _loop_types(ufunc, *map(_type_of, inputs)) if method == "__call__" and not options else None
        if types:
            tensors = map(_operands(self.tensor.device), map(_unwrapped, inputs), types)
            result = _result(UFUNCS[ufunc](*tensors), summed=ufunc in SUMMING and out is None)
        else:
            result = _on_host(getattr(ufunc, method), inputs, options, inputs[0] if method == "at" else None)
        if out is None:
            return result
        out[...] = result
        return out

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return self._call(FUNCTIONS.get(function), function, arguments, options, function in _WRITING_FUNCTIONS)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(np.ndarray, name)
        if not callable(method):
            return getattr(np.asarray(self), name)
        changes = name in _WRITING_METHODS
        return lambda *arguments, **options: self._call(METHODS.get(name), method, (self, *arguments), options, changes)

    def _call(
        self, on_card: Any, on_host: Any, arguments: Sequence[Any], options: Mapping[str, Any], changes: bool
    ) -> Any:
        if on_card and takes(on_card, len(arguments) + 1, tuple(options)):
            result = on_card(_operands(self.tensor.device), *map(_unwrapped, arguments), **options)
            if result is not NotImplemented:
                return _result(result, summed=on_card in SUMMING)
        return _on_host(on_host, arguments, options, arguments[0] if changes else options.get("out"))

    def _index(self, key: Any) -> tuple[Any, ...] | None:
        """None for what PyTorch lacks: steps backwards."""
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, slice) and (part.step or 1) < 0 for part in parts):
            return None
        plain = [part is None or part is ... or isinstance(part, slice) for part in parts]
        if all(is_plain or isinstance(part, int | np.integer) for part, is_plain in zip(parts, plain, strict=True)):
            return tuple(int(part) if isinstance(part, np.integer) else part for part in parts)
        # Beside an array NumPy treats a number as one too, which can move the axes.
        operand = _operands(self.tensor.device)
        tensors = (part if skip else operand(_unwrapped(part)) for part, skip in zip(parts, plain, strict=True))
        return tuple(
            torch.atleast_1d(each if each.dtype == torch.bool else each.long()) if isinstance(each, Tensor) else each
            for each in tensors
        )


def place(values: Any, device: torch.device) -> Any:
    """An array on the card, unless PyTorch lacks its type."""
    movable = isinstance(values, np.ndarray) and values.dtype in TORCH_TYPES
    return CardArray(_operands(device)(values)) if movable else values


_operands = functools.cache(Operands)


def _is_whole(part: Any) -> bool:
    return part is ... or (isinstance(part, slice) and part == slice(None))


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    return value.tensor if isinstance(value, CardArray) else value


def _result(tensor: Any, summed: bool = False) -> Any:
    if isinstance(tensor, list):
        return list(map(_result, tensor))
    return np.asarray(CardArray(tensor))[()] if tensor.ndim < (2 if summed else 1) else CardArray(tensor)


def _type_of(value: Any) -> Any:
    """Python's numbers take on the type of the arrays that they meet."""
    return type(value) if type(value) in (int, float) else getattr(value, "dtype", None) or np.asarray(value).dtype


@functools.cache
def _loop_types(ufunc: np.ufunc, *types: Any) -> tuple[np.dtype[Any], ...] | None:
    """The types to which NumPy casts the inputs, if the card can do the same."""
    if ufunc not in UFUNCS:
        return None
    *inputs, result = ufunc.resolve_dtypes((*types, None))
    possible = all(each in TORCH_TYPES for each in inputs) and (ufunc not in SUMMING or result.kind == "f")
    return tuple(inputs) if possible else None


def _on_host(
    function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any], changed: Any = None
) -> Any:
    """`changed` is the argument that the function writes to. Matrices go back to the card."""
    copies: dict[int, Array] = {}
    devices = []

    def copied(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        if not isinstance(value, CardArray):
            return value
        devices.append(value.tensor.device)
        return copies.setdefault(id(value), np.asarray(value))

    result = function(*copied(list(arguments)), **{name: copied(value) for name, value in options.items()})
    if isinstance(changed, CardArray):
        changed[...] = copies[id(changed)]
    goes_back = devices and isinstance(result, np.ndarray) and result.ndim > 1 and result.dtype.kind == "f"
    return place(result, devices[0]) if goes_back else result
