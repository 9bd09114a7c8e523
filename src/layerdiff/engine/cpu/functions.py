"""Activations, the softmax and norms, to the accuracy of float32."""

import math
from typing import Any

import numpy as np
from numba import types

from layerdiff.engine.cpu.native import floats_at, inner, structure
from layerdiff.engine.cpu.target import PANEL
from layerdiff.engine.cpu.vectors import F32, I32, Code, Value, Variable, emitted, emitted_with

_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_quick": (1.702, 0.0), "gelu_tanh": (_TANH_SLOPE, 0.044715 * _TANH_SLOPE)}
"""Each is `x * sigmoid(a * x + b * x ** 3)`, for these `a` and `b`."""

_ROUNDER = 1.5 * 2**23
_LOG_2 = (355 / 512, math.log(2) - 355 / 512)  # the first part is short enough for its multiples to be exact
_FAINTEST = -80.0  # below this, weights would be subnormal in the next product, which is slow


def _exponential_parts(values: Value) -> tuple[Value, Value]:
    """A power of two and a small rest, such that the exponential is `power * (1 + rest)`."""
    values = values.at_least(-87).at_most(88)
    rounded = values.times_plus(1 / math.log(2), _ROUNDER)
    exponent = rounded - _ROUNDER
    for part in _LOG_2:
        values = exponent.times_plus(-part, values)
    series = values.like(1 / math.factorial(7))
    for order in range(6, 0, -1):
        series = series.times_plus(values, 1 / math.factorial(order))
    return ((rounded.convert("bitcast", I32) + 127) << 23).convert("bitcast", F32), series * values


def _exp(values: Value) -> Value:
    power, rest = _exponential_parts(values)
    return power.times_plus(rest, power)


def _capped(values: Value, cap: Value) -> Value:
    """`cap * tanh(values / cap)`, through exp - 1 so that small values keep their digits."""
    power, rest = _exponential_parts((values * (cap.like(2) / cap)).at_most(40))
    growth = power.times_plus(rest, power - 1)
    return growth / (growth + 2) * cap


@emitted
def cap_panels(code: Code, target: Value, length: Value, cap: Value) -> None:
    with code.loop((length + (PANEL - 1)) / PANEL) as panel:
        place = target.pointer() + panel * (4 * PANEL)
        place.store(_capped(place.load(F32, PANEL), cap))


@emitted
def add_panel(code: Code, target: Value, term: Value) -> None:
    target.pointer().store(target.pointer().load(F32, PANEL) + term.pointer().load(F32, PANEL))


@emitted
def activate_panel(code: Code, target: Value, factor: Value, slope: Value, cubic: Value) -> None:
    """Replace a panel's values by their activation, times those at `factor` unless that is 0."""
    values = target.pointer().load(F32, PANEL)
    result = Variable(values / (_exp((values * values).times_plus(cubic, slope) * values * -1) + 1))
    with code.when(factor > 0):
        result.value *= factor.pointer().load(F32, PANEL)
    target.pointer().store(result.value)


@emitted_with(types.float32)
def weigh(code: Code, scores: Value, length: Value, first: Value, last: Value, scale: Value) -> Value:
    """Turn `length` products into a softmax's weights, 0 outside `first` to `last`, and give their sum."""
    lanes, panels = code.constant(I32, list(range(PANEL)), PANEL), (length + (PANEL - 1)) / PANEL
    largest, total = Variable(code.constant(F32, -math.inf, PANEL)), Variable(code.constant(F32, 0, PANEL))
    with code.loop(panels) as panel:
        place, keys = scores.pointer() + panel * (4 * PANEL), lanes + (panel * PANEL).convert("trunc", I32)
        hidden = (keys < first.convert("trunc", I32)) | (keys > last.convert("trunc", I32))
        values = place.load(F32, PANEL) * scale
        values = hidden.choose(values.like(-math.inf), values)
        place.store(values)
        largest.value = largest.value.at_least(values)
    top = largest.value.fold(Value.at_least)
    with code.loop(panels) as panel:
        place = scores.pointer() + panel * (4 * PANEL)
        values = place.load(F32, PANEL) - top
        weights = (values < _FAINTEST).choose(values.like(0), _exp(values))
        place.store(weights)
        total.value += weights
    return total.value.fold(Value.__add__)


NORM, _ = structure("size", "weight", "bias", "centred", epsilon=np.float32)
"""A size of 0 stands for no norm."""


@inner
def normalise(norm: Any, source: int, target: int) -> None:
    values, result, weight, bias = floats_at(source), floats_at(target), floats_at(norm.weight), floats_at(norm.bias)
    size = norm.size
    mean = squares = np.float32(0)
    if norm.centred:
        for index in range(size):
            mean += values[index]
        mean /= np.float32(size)
    for index in range(size):
        squares += (values[index] - mean) * (values[index] - mean)
    factor = np.float32(1) / np.sqrt(squares / np.float32(size) + norm.epsilon)
    for index in range(size):
        result[index] = (values[index] - mean) * factor * weight[index]
    for index in range(size if norm.bias else 0):
        result[index] += bias[index]
