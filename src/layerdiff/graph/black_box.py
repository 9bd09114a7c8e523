"""Operations of graphs that were traced from a model's own code."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from layerdiff.graph.node import Context, Operation
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Weight


@dataclass(frozen=True)
class BlackBox(Operation):
    """It can be run on any inputs and with other weights, but its maths is not known."""

    parameters: Mapping[str, Weight]
    """By their paths within the module."""
    spans: tuple[int, ...]
    """All its inputs, unless a row of the result depends on that row alone."""
    activations: tuple[str, ...]
    """The keys of `ACTIVATIONS` that it is seen to use."""
    swap: tuple[str, str] | None
    """One of those, and another to use in its place."""
    score_factor: float | None
    """A further factor on the products of queries and keys. None where it holds no attention."""

    @property
    def spanning(self) -> tuple[int, ...]:
        return self.spans

    def weights(self) -> dict[str, Weight]:
        return dict(self.parameters)


@dataclass(frozen=True)
class Scale(Operation):
    factor: float

    def apply(self, context: Context, *inputs: Array) -> Array:
        scaled: Array = inputs[0] * context.rounding.at("weight", np.full((1, 1, 1), self.factor, np.float32))
        return scaled
