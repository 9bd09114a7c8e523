"""Reference operations that work on each token by itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerdiff.graph.node import Context, Operation
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Weight

Positions = Callable[[Run], Array]
"""Gives the position `[tokens]` that an operation uses for each token."""


def true_positions(run: Run) -> Array:
    return run.positions


@dataclass(frozen=True)
class Embed(Operation):
    table: Weight
    position_table: Weight | None = None
    positions: Positions = true_positions
    scale: float = 1.0
    """A factor on the table's rows."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        values = self.table.rows(context.store, context.run.tokens[context.rows])[None]
        if self.scale != 1:
            scale = context.rounding.at("weight", np.full((1, 1, 1), self.scale, np.float32))
            values = context.rounding.at("weight", values) * scale
        if self.position_table is None:
            return values
        positions = np.clip(self.positions(context.run)[context.rows], 0, self.position_table.shape[0] - 1)
        learnt = self.position_table.rows(context.store, positions)[None]
        total: Array = context.rounding.at("weight", values) + context.rounding.at("weight", learnt)
        return total


def soft_cap(context: Context, values: Array, cap: float | None) -> Array:
    """`cap * tanh(values / cap)`, if there is a cap."""
    if cap is None:
        return values
    rounded = partial(context.rounding.at, "intermediate")
    capped: Array = rounded(np.tanh(rounded(rounded(values) / np.float32(cap)))) * np.float32(cap)
    return capped


@dataclass(frozen=True)
class Linear(Operation):
    weight: Weight
    bias: Weight | None = None
    cap: float | None = None
    """A soft cap on the result."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        return soft_cap(context, self.product(context, inputs[0]), self.cap)

    def product(self, context: Context, values: Array) -> Array:
        """The result before any cap."""
        stored = context.store.tensors[self.weight.name]
        rounding = context.rounding
        values = rounding.operand(values, stored.type, stored.block)
        flat = values.reshape(-1, values.shape[-1])
        outputs = min(self.weight.shape[0], context.columns or self.weight.shape[0])
        result = np.empty((len(flat), outputs), np.float32, like=flat)
        start = 0
        for block in self.weight.blocks(context.store, outputs):
            _multiply(flat, block, result[:, start : start + len(block)])
            start += len(block)
        product = rounding.terms("partial_sum", result.reshape(*values.shape[:-1], outputs), flat.shape[-1])
        if self.bias is None:
            return product
        bias = self.bias.read(context.store)[None, None, :outputs]
        biased: Array = rounding.at("intermediate", product) + rounding.at("weight", bias)
        return biased


def _multiply(rows: Array, weight: Array, result: Array) -> None:
    """BLAS repacks the weight for each product, which for few rows costs more than the arithmetic."""
    if len(rows) <= 4:
        for row, target in zip(rows, result, strict=True):
            np.matmul(weight, row, out=target)
    elif len(rows) <= 96:
        result[:] = (weight @ rows.T).T
    else:
        np.matmul(rows, weight.T, out=result)


@dataclass(frozen=True)
class Norm(Operation):
    """RMS norm or, if `centred`, layer norm, over each group of values as long as the weight."""

    weight: Weight
    epsilon: float
    bias: Weight | None = None
    centred: bool = False
    offset: float = 0.0
    """Added to the weight."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        rounding = context.rounding
        groups = inputs[0].reshape(*inputs[0].shape[:2], -1, self.weight.shape[0])
        normal = rounding.at("intermediate", self.normalise(context, groups))
        weight = rounding.at("weight", self.weight.read(context.store)[None, None, None])
        result = normal * (rounding.at("intermediate", weight + np.float32(self.offset)) if self.offset else weight)
        if self.bias is not None:
            bias = rounding.at("weight", self.bias.read(context.store)[None, None, None])
            result = rounding.at("intermediate", result) + bias
        flat: Array = result.reshape(*result.shape[:2], -1)
        return flat

    def normalise(self, context: Context, groups: Array) -> Array:
        """`[lanes, rows, groups, size]`, scaled to a mean square of one."""
        rounding = context.rounding
        if self.centred:
            mean = rounding.terms("partial_sum", groups, groups.shape[-1]).mean(axis=-1, keepdims=True)
            groups = groups - rounding.at("intermediate", mean)
        mean_square = rounding.positive_sum(rounding.at("square", groups * groups)) / groups.shape[-1]
        normal: Array = groups * rounding.at("intermediate", 1 / np.sqrt(mean_square + np.float32(self.epsilon)))
        return normal


def sigmoid(values: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-values))
    return result


def _erf(values: Array) -> Array:
    from scipy.special import erf

    result: Array = erf(values)
    return result


Round = Callable[[Array], Array]

ACTIVATIONS: dict[str, Callable[[Array, Round], Array]] = {
    "silu": lambda x, rounded: x * rounded(sigmoid(x)),
    # The GELUs cancel digits in 1 + tanh and 1 + erf, so that is where their rounding must be.
    "gelu_tanh": lambda x, rounded: (
        x / 2 * (1 + rounded(np.tanh(rounded(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))))
    ),
    "gelu": lambda x, rounded: x / 2 * (1 + rounded(_erf(rounded(x / math.sqrt(2))))),
    "gelu_quick": lambda x, rounded: x * rounded(sigmoid(rounded(1.702 * x))),
    "relu": lambda x, rounded: np.maximum(x, 0),
    "relu_squared": lambda x, rounded: np.square(np.maximum(x, 0)),
    "sigmoid": lambda x, rounded: sigmoid(x),
    "tanh": lambda x, rounded: np.tanh(x),
    "identity": lambda x, rounded: x,
}


@dataclass(frozen=True)
class Activation(Operation):
    """`function` of the first input, times the second if there is one."""

    function: str

    def apply(self, context: Context, *inputs: Array) -> Array:
        def rounded(values: Array) -> Array:
            return context.rounding.at("activation", values)

        result = rounded(ACTIVATIONS[self.function](rounded(inputs[0]), rounded))
        result = context.rounding.gated(result, inputs[0])
        return result * inputs[1] if len(inputs) > 1 else result


@dataclass(frozen=True)
class Add(Operation):
    """The residual stream plus a branch."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        total: Array = inputs[0] + inputs[1]
        return total
