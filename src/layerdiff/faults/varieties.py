"""Reference operations with extra parameters, each of which makes them wrong in some way."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.graph.attention import Softmax
from layerdiff.graph.node import Context
from layerdiff.graph.operations import Linear, Norm, soft_cap
from layerdiff.graph.rope import Pairing, Rope
from layerdiff.numerics.formats import FLOAT16, FLOAT32, Array, Format


@dataclass(frozen=True)
class OddNorm(Norm):
    epsilon_outside: bool = False
    divisor: float = 1.0
    """A factor on the number that the sum of squares is divided by."""
    summed: slice | None = None
    """The only values that enter the sum of squares."""
    axes: tuple[int, ...] = (3,)
    """What the statistics run over: 1 the tokens of a call, 2 the heads, 3 the values of one."""
    variance_only: bool = False
    """The variance is taken about the mean, but the mean stays in the values."""
    raw_variance: bool = False
    """The mean is taken off the values, but not off the variance."""
    power: float = 0.5
    """Of the mean square, that the values are divided by."""
    largest_sum: float = np.inf
    """A larger sum of squares overflows."""
    normal_format: Format = FLOAT32
    """What the values are rounded to before the weight is applied."""

    @property
    def spanning(self) -> tuple[int, ...]:
        return (0,) if 1 in self.axes else ()

    @property
    def looks_ahead(self) -> bool:
        return 1 in self.axes

    def normalise(self, context: Context, groups: Array) -> Array:
        if 1 not in self.axes:
            return self._normalise(context, groups)
        parts = np.split(groups, context.run.last_rows[context.run.last_rows < groups.shape[1] - 1] + 1, axis=1)
        return np.concatenate([self._normalise(context, part) for part in parts], axis=1)[:, context.rows]

    def _normalise(self, context: Context, groups: Array) -> Array:
        rounding = context.rounding
        centred = groups - rounding.at("intermediate", groups.mean(axis=self.axes, keepdims=True))
        spread = centred if (self.centred or self.variance_only) and not self.raw_variance else groups
        squares = rounding.at(
            "square", np.square(spread[..., self.summed if self.summed and 3 in self.axes else slice(None)])
        )
        mean_square = squares.mean(axis=self.axes, keepdims=True) * (squares.shape[3] / groups.shape[3] / self.divisor)
        mean_square[mean_square * groups.shape[3] > self.largest_sum] = np.inf
        root = (
            mean_square**self.power + self.epsilon
            if self.epsilon_outside
            else (mean_square + self.epsilon) ** self.power
        )
        normal: Array = (centred if self.centred else groups) / rounding.at("intermediate", root)
        return self.normal_format.round(normal)


@dataclass(frozen=True)
class OddSoftmax(Softmax):
    form: Callable[[Array], Array] | None = None
    """Gives probabilities for masked scores `[lanes, rows, heads, keys]`."""
    sink: float = 0.0
    """The number of extra keys with a score and a value of zero."""
    masked_score: float | None = None
    """What the hidden keys of a call get in place of minus infinity."""
    cap: float | None = None
    """A soft cap on the scores, for an engine that applies it here."""

    @property
    def looks_ahead(self) -> bool:
        return self.masked_score is not None or super().looks_ahead

    def apply(self, context: Context, *inputs: Array) -> Array:
        return super().apply(context, soft_cap(context, inputs[0], self.cap))

    def normalise(self, context: Context, scores: Array) -> Array:
        if self.masked_score is not None:
            present = (np.arange(context.keys) < context.run.call_stop[context.rows, None])[:, None]
            scores = np.where(np.isneginf(scores) & present, np.float32(self.masked_score), scores)
        if self.form:
            return context.rounding.at("intermediate", self.form(context.rounding.at("intermediate", scores)))
        extra = np.full((*scores.shape[:-1], 1), np.log(self.sink) if self.sink else -np.inf, np.float32)
        return super().normalise(context, np.concatenate([scores, extra], axis=-1))[..., :-1]


@dataclass(frozen=True)
class OddRope(Rope):
    signs: tuple[int, int] = (-1, 1)
    """Of the sine term, for the first and the second member of a pair."""
    table_pairing: Pairing | None = None
    """The pairing for which the cosine and sine tables were laid out."""
    swapped: bool = False
    """Cosine and sine have changed places."""
    in_place: bool = False
    """The second member reads the first one's result."""
    by_head: bool = False
    """Each head turns as if its index were its position."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        indices = np.arange(inputs[0].shape[-1] // self.head_size)[None, None, :, None]
        angles = indices * self.frequencies if self.by_head else self.angles(context)
        tables = np.zeros((2, *angles.shape[:-1], self.head_size), np.float32)
        for members in replace(self, pairing=self.table_pairing or self.pairing).pairs:
            tables[..., members] = self.magnitude * np.cos(angles), self.magnitude * np.sin(angles)
        cosine, sine = (context.rounding.at("table", table) for table in tables[:: -1 if self.swapped else 1])
        heads = context.rounding.at("intermediate", inputs[0].reshape(*inputs[0].shape[:2], -1, self.head_size))
        result = np.broadcast_to(heads, (max(len(heads), len(cosine)), *heads.shape[1:])).copy()
        first, second = self.pairs
        result[..., first] = (
            heads[..., first] * cosine[..., first] + self.signs[0] * heads[..., second] * sine[..., first]
        )
        partner = (result if self.in_place else heads)[..., first]
        result[..., second] = heads[..., second] * cosine[..., second] + self.signs[1] * partner * sine[..., second]
        return result.reshape(*result.shape[:2], -1)


@dataclass(frozen=True)
class TiledLinear(Linear):
    """Rounds its running sum after every `tile` terms."""

    tile: int = 1
    sum_format: Format = FLOAT16
    rounds_parts: bool = False
    """The sum of each tile is rounded too, before it is added."""

    def product(self, context: Context, values: Array) -> Array:
        columns = self.weight.read(context.store).T.copy()
        total = np.zeros((*values.shape[:2], columns.shape[1]), np.float32, like=values)
        for start in range(0, len(columns), self.tile):
            part = values[..., start : start + self.tile] @ columns[start : start + self.tile]
            total = self.sum_format.round(total + (self.sum_format.round(part) if self.rounds_parts else part))
        return total if self.bias is None else total + self.bias.read(context.store)
