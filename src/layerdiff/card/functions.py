"""NumPy's functions in PyTorch. Each takes `Operands` and then NumPy's arguments, and may give NotImplemented."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TYPE_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
TORCH_TYPES = {np.dtype(name): getattr(torch, name) for name in _TYPE_NAMES}
NUMPY_TYPES = {each: dtype for dtype, each in TORCH_TYPES.items()}

_SAME_NAMES = """absolute add bitwise_and bitwise_or bitwise_xor ceil cos divide exp expm1 floor fmax fmin greater
greater_equal isfinite isinf isnan less less_equal log log1p logical_and logical_not logical_or matmul maximum minimum
multiply negative not_equal sin sqrt square subtract tanh"""
UFUNCS: dict[np.ufunc, Callable[..., Tensor]] = {
    **{getattr(np, name): getattr(torch, name) for name in _SAME_NAMES.split()},
    np.equal: torch.eq,
    np.invert: torch.bitwise_not,
    np.left_shift: torch.bitwise_left_shift,
    np.power: torch.pow,
    np.right_shift: torch.bitwise_right_shift,
    np.rint: torch.round,
    np.vecdot: torch.linalg.vecdot,
}


class Operands:
    """Makes tensors on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._number = functools.lru_cache(1024, typed=True)(self._upload)

    def __call__(self, value: Any, dtype: Any = None) -> Tensor:
        if isinstance(value, Tensor):
            return value if dtype is None else value.to(TORCH_TYPES[np.dtype(dtype)])
        # Zero is left out of the cache, which cannot tell its signs apart.
        return self._number(value, dtype) if np.isscalar(value) and value else self._upload(value, dtype)

    def common(self, *values: Any) -> list[Tensor]:
        """In the type that NumPy would give them together."""
        dtype = np.result_type(*(NUMPY_TYPES[each.dtype] if isinstance(each, Tensor) else each for each in values))
        return [self(each, dtype) for each in values]

    def _upload(self, value: Any, dtype: Any) -> Tensor:
        values = np.require(value, dtype, ["C", "W"])
        if values.dtype not in TORCH_TYPES or min(values.strides, default=0) < 0:
            values = values.astype(values.dtype if values.dtype in TORCH_TYPES else np.int64)
        return torch.from_numpy(values).to(self.device, non_blocking=True, copy=True)


@functools.cache
def takes(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _reduction(reduce: Callable[..., Tensor], with_initial: Callable[..., Tensor] | None = None) -> Any:
    def function(
        operand: Operands, values: Tensor, axis: Any = None, *, keepdims: bool = False, initial: Any = None
    ) -> Any:
        if not values.numel() or (initial is not None and not with_initial):
            return NotImplemented
        if reduce is torch.mean and not values.is_floating_point():
            values = values.double()
        result = reduce(values, dim=tuple(range(values.ndim)) if axis is None else axis, keepdim=keepdims)
        return result if initial is None or not with_initial else with_initial(*operand.common(result, initial))

    return function


def _filled(value: float | None) -> Any:
    def function(operand: Operands, shape: Any, dtype: Any = float) -> Any:
        if np.dtype(dtype) not in TORCH_TYPES:
            return NotImplemented
        tensor = torch.empty(shape, dtype=TORCH_TYPES[np.dtype(dtype)], device=operand.device)
        return tensor if value is None else tensor.fill_(value)

    return function


def _astype(operand: Operands, values: Tensor, dtype: Any, *, copy: bool = True) -> Any:
    return values.to(TORCH_TYPES[np.dtype(dtype)], copy=copy) if np.dtype(dtype) in TORCH_TYPES else NotImplemented


def _view(operand: Operands, values: Tensor, dtype: Any) -> Any:
    return values.view(TORCH_TYPES[np.dtype(dtype)]) if np.dtype(dtype) in TORCH_TYPES else NotImplemented


def _concatenate(operand: Operands, parts: Sequence[Any], axis: int = 0) -> Tensor:
    return torch.cat(operand.common(*map(operand, parts)), axis)


def _where(operand: Operands, condition: Any, chosen: Any, other: Any) -> Tensor:
    chosen, other = operand.common(chosen, other)
    return torch.where(operand(condition, bool), chosen, other)


def _clip(operand: Operands, values: Tensor, min: Any = None, max: Any = None) -> Tensor:
    values = values if min is None else torch.maximum(*operand.common(values, min))
    return values if max is None else torch.minimum(*operand.common(values, max))


def _take(operand: Operands, values: Any, indices: Any, axis: int) -> Tensor:
    values = operand(values)
    return values[(slice(None),) * (axis % values.ndim) + (operand(indices, np.int64),)]


def _repeat(operand: Operands, values: Tensor, repeats: Any, axis: int | None = None) -> Any:
    return values.repeat_interleave(repeats, axis) if isinstance(repeats, int) else NotImplemented


def _resize(operand: Operands, values: Tensor, shape: Any) -> Tensor:
    size = int(np.prod(shape))
    return values.reshape(-1).repeat(math.ceil(size / values.numel()))[:size].reshape(np.atleast_1d(shape).tolist())


def _split(operand: Operands, values: Tensor, places: Any, axis: int = 0) -> list[Tensor]:
    return list(values.tensor_split(np.asarray(places).tolist(), axis))


def _einsum(operand: Operands, subscripts: str, first: Any, second: Any) -> Tensor:
    tensors = operand.common(first, second)
    # The variance of the draws, of which a matrix product would make a million tiny ones.
    return torch.mul(*tensors).sum(0) if subscripts == "sij,sij->ij" else torch.einsum(subscripts, *tensors)


_REDUCTIONS = {
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "max": _reduction(torch.amax, torch.maximum),
    "min": _reduction(torch.amin, torch.minimum),
    "any": _reduction(torch.any),
    "all": _reduction(torch.all),
}
SUMMING = {np.matmul, np.vecdot, _einsum, *_REDUCTIONS.values()}
_METHODS_AND_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_REDUCTIONS,
    "astype": _astype,
    "clip": _clip,
    "copy": lambda operand, values: values.clone(memory_format=torch.contiguous_format),
    "ravel": lambda operand, values: values.reshape(-1),
    "repeat": _repeat,
    "reshape": lambda operand, values, *shape: values.reshape(*shape),
    "swapaxes": lambda operand, values, first, second: values.swapaxes(first, second),
    "take": _take,
    "transpose": lambda operand, values, *axes: values.permute(*axes or range(values.ndim)[::-1]),
}
METHODS = _METHODS_AND_FUNCTIONS | {"view": _view}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): function for name, function in _METHODS_AND_FUNCTIONS.items()},
    np.append: lambda operand, first, second: _concatenate(operand, [operand(x).reshape(-1) for x in (first, second)]),
    np.broadcast_to: lambda operand, values, shape: values.broadcast_to(shape),
    np.concatenate: _concatenate,
    np.einsum: _einsum,
    np.empty: _filled(None),
    np.empty_like: lambda operand, values: values.new_empty(values.shape),
    np.isneginf: lambda operand, values: values.isneginf(),
    np.lib.stride_tricks.sliding_window_view: lambda operand, values, length: (
        values.unfold(0, length, 1) if values.ndim == 1 and isinstance(length, int) else NotImplemented
    ),
    np.ones: _filled(1),
    np.ones_like: lambda operand, values: values.new_ones(values.shape),
    np.resize: _resize,
    np.roll: lambda operand, values, shift, axis=None: values.roll(shift, () if axis is None else axis),
    np.split: _split,
    np.where: _where,
    np.zeros: _filled(0),
    np.zeros_like: lambda operand, values: values.new_zeros(values.shape),
}
