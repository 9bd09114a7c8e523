"""Operations of graphs that were traced from a model's own code."""

from dataclasses import dataclass

import numpy as np

from layerdiff.graph.node import Context, Operation
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Weight


@dataclass(frozen=True)
class BlackBox(Operation):
    """It can be run on any inputs and with other weights, but its maths is not known."""

    module: str
    """The path of the module whose code it is."""
    parameters: tuple[tuple[str, Weight], ...]
    """By their paths in the model."""
    spans: tuple[int, ...]
    """All its inputs, unless a row of the result depends on that row alone."""
    attends: bool
    """Whether it holds a product with keys or values."""

    @property
    def spanning(self) -> tuple[int, ...]:
        return self.spans

    def weights(self) -> dict[str, Weight]:
        return {path.removeprefix(f"{self.module}."): weight for path, weight in self.parameters}


@dataclass(frozen=True)
class Scale(Operation):
    factor: float

    def apply(self, context: Context, *inputs: Array) -> Array:
        scaled: Array = inputs[0] * context.rounding.at("weight", np.full((1, 1, 1), self.factor, np.float32))
        return scaled
