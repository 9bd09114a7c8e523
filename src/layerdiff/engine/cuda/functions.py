"""Activations, soft caps and norms, in float32."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerdiff.engine.cuda.launching import await_inputs, let_next_start, overlapped

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gelu_quick", "relu")


class Scaling(NamedTuple):
    """A norm, or without a weight none. The numbers are constants of the kernels."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    epsilon: Any = None
    centred: Any = None


@triton.jit
def activated(values: tl.tensor, function: tl.constexpr) -> tl.tensor:
    if function == "silu":
        return values * tl.sigmoid(values)
    elif function == "gelu":
        return values / 2 * (1 + tl.erf(values * 0.7071067811865476))
    elif function == "gelu_tanh":
        return values * tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif function == "gelu_quick":
        return values * tl.sigmoid(1.702 * values)
    else:
        return tl.where(values < 0, 0.0, values)


@triton.jit
def capped(values: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """`cap * tanh(values / cap)`, if there is a cap. Near zero only the series keeps all the digits."""
    if cap is not None:
        square = values * values / (cap * cap)
        series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        values = tl.where(square < 1 / 16, values * series, cap * (2 * tl.sigmoid(values * (2 / cap)) - 1))
    return values


@triton.jit
def load_vector(vector: tl.tensor, places: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """As float32, and zero past the end or if there is no vector."""
    if vector is None:
        return 0.0
    else:
        return tl.load(vector + places, mask=places < size, other=0).to(tl.float32)


@triton.jit
def moments(norm: Scaling, values: tl.tensor, inside: tl.tensor, size: tl.constexpr) -> tl.tuple:
    """What a norm subtracts along the last axis, and what it then multiplies by. Values are zero unless `inside`."""
    mean = 0.0
    if norm.centred:
        mean = tl.sum(values, axis=-1, keep_dims=True) / size
        values = tl.where(inside, values - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(values * values, axis=-1, keep_dims=True) / size + norm.epsilon)


@triton.jit
def _normalise(
    source: tl.tensor,
    norm: Scaling,
    stream: tl.tensor,
    target: tl.tensor,
    size: tl.constexpr,
    padded: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    let_next_start(overlap)
    row, columns = tl.program_id(0).to(tl.int64) * size, tl.arange(0, padded)
    weight, bias = load_vector(norm.weight, columns, size), load_vector(norm.bias, columns, size)
    await_inputs(overlap)
    values = load_vector(source + row, columns, size)
    mean, factor = moments(norm, values, columns < size, size)
    values = (values - mean) * factor * weight + bias
    if stream is not None:
        values += load_vector(stream + row, columns, size)
    tl.store(target + row + columns, values, mask=columns < size)


def normalise(source: Tensor, norm: Scaling, stream: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The norm of each row, plus `stream`."""
    target, padded = torch.empty_like(source, dtype=dtype), triton.next_power_of_2(source.shape[1])
    launch = overlapped(source.device) | {"num_warps": min(max(padded // 256, 1), 16)}
    _normalise[(len(source),)](source, norm, stream, target, source.shape[1], padded, **launch)
    return target
