"""Where an engine rounds, and to what."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from layerdiff.numerics.formats import FLOAT32, BlockFormat, Format

Point = Literal[
    "operand",  # activations on their way into a matrix product
    "weight",  # weights, cast to the working type
    "partial_sum",  # the running sum of a matrix product, after each tile
    "query",  # queries on their way into the scores
    "cache",  # keys and values
    "probability",  # probabilities on their way into the mix
    "mix_sum",  # the running sum of the mix, after each key
    "activation",  # the input and the result of an activation function
    "table",  # cosines and sines
    "frequency",  # RoPE frequencies
    "angle",  # RoPE angles
    "square",  # the squares inside a norm
    "intermediate",  # any other value inside an operation
    "output",  # the result of an operation
]

_WIDE_BY_DEFAULT: frozenset[Point] = frozenset({"partial_sum", "mix_sum", "frequency", "angle"})


@dataclass(frozen=True)
class Precision:
    """The coarsest rounding that a healthy engine of this kind may do."""

    working: Format = FLOAT32
    points: Mapping[Point, Format | BlockFormat] = field(default_factory=dict)
    """Points that are coarser than the working type."""
    operands_follow_weights: bool = False
    """Activations are cast to a 16-bit weight's type before the product, as in ggml."""
    quantised_operands: bool = False
    """Activations are quantised to 8 bits before a product with a quantised weight."""
    operand_block: int = 32
    """The number of those that share a scale, unless the weight's blocks are larger."""
    tile: int = 32
    """The number of terms between two roundings of a partial sum."""

    def at(self, point: Point) -> Format | BlockFormat:
        default = FLOAT32 if point in _WIDE_BY_DEFAULT else self.working
        return max(self.points.get(point, default), default, key=lambda each: each.spread)

    def allowing(self, points: Mapping[Point, Format | BlockFormat]) -> "Precision":
        """This precision with more rounding allowed. No point becomes finer."""
        coarser = {point: each for point, each in points.items() if each.spread > self.at(point).spread}
        return replace(self, points={**self.points, **coarser})

    def __str__(self) -> str:
        parts = [self.working.name]
        for point, label in _LABELS.items():
            if point in self.points and self.at(point) != self.working:
                parts.append(f"{self.at(point).name} {label}")
        if self.quantised_operands:
            parts.append("8-bit activations")
        return ", ".join(parts)


_LABELS: dict[Point, str] = {"cache": "cache", "operand": "matmul inputs", "table": "RoPE tables"}
