"""A mixture of experts. Choices and weights are `[lanes, rows, experts]`, and zero for an expert that is not used."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.graph.node import Context, Operation
from layerdiff.graph.operations import sigmoid
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import EXACT
from layerdiff.weights.store import Weight

_NEAR_TIE = 5.0  # in units of noise
_DOUBT = 0.6  # the noise of an exact tie, as a share of the error that the other choice makes
_FADING = 3.5  # in the same units. A wider tie seldom breaks the other way, and the limit of a row has room for that
_UNUSED = 1e-7  # noise moves a zero by less than this


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shares: Array = weights / weights.sum(axis=-1, keepdims=True)
    return shares


SCORES: dict[str, Callable[[Array], Array]] = {"softmax": _softmax, "sigmoid": sigmoid}


def is_used(weights: Array) -> Array:
    """Which choices or weights are not zero. NaN counts, so that it spreads."""
    used: Array = ~(np.abs(weights) <= _UNUSED)
    return used


def largest(values: Array, count: int) -> Array:
    """A mask of the `count` largest values along the last axis. Of equal values, the first win."""
    chosen = np.zeros(values.shape, bool)
    np.put_along_axis(chosen, np.argsort(-values, axis=-1, kind="stable")[..., :count], True, axis=-1)
    return chosen


@dataclass(frozen=True)
class Choose(Operation):
    """1 for each of the `count` experts with the largest logits."""

    count: int

    def apply(self, context: Context, *inputs: Array) -> Array:
        # Engines rank logits or scores, and a relative error in a score is an absolute one in its logit.
        logits = inputs[0] + (context.rounding.at("intermediate", np.ones_like(inputs[0])) - 1)
        chosen = largest(logits, self.count).astype(np.float32)
        spread = context.rounding.spread(logits)
        if spread is not None:
            chosen[1:] += self._doubt(logits[0], spread, chosen[0] > 0, chosen[1:] > 0)
        return chosen

    @staticmethod
    def _doubt(logits: Array, spread: Array, exact: Array, drawn: Array) -> Array:
        """What moves each draw `[draws, rows, experts]` towards the other side of its row's near ties.

        A healthy engine may break a near tie either way, however few of the draws happen to. So a tied expert that a
        draw left in its place takes a step towards the other one, which the later nodes carry as noise.
        """
        lowest_in = np.where(exact, logits, np.inf).min(axis=-1, keepdims=True)
        highest_out = np.where(exact, -np.inf, logits).max(axis=-1, keepdims=True)
        margins = np.where(exact, logits - highest_out, lowest_in - logits) / (np.sqrt(2) * spread)
        doubts = np.where(margins < _NEAR_TIE, _DOUBT * np.exp(-np.square(margins / _FADING)), 0)
        step = np.zeros_like(doubts)
        for sign, side in ((-1, exact), (1, ~exact)):  # those that may leave, or enter, share one step
            own = doubts * side
            step += sign * own * own.max(axis=-1, keepdims=True) / np.sqrt(np.vecdot(own, own) + 1e-30)[:, None]
        moves: Array = (step * (drawn == exact)).astype(np.float32)
        return moves


@dataclass(frozen=True)
class Weigh(Operation):
    """The scores, from the logits of all experts, of those that the second input chose."""

    score: str
    renormalised: bool
    """The chosen scores are divided by their sum."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        rounding = context.rounding
        scores = rounding.at("intermediate", SCORES[self.score](rounding.at("intermediate", inputs[0])))
        weights: Array = np.where(is_used(inputs[1]), scores * inputs[1], 0)
        if self.renormalised:
            weights = weights / rounding.at("intermediate", weights.sum(axis=-1, keepdims=True))
        return weights


@dataclass(frozen=True)
class Expert:
    """A gated feed-forward block."""

    gate: Operation
    up: Operation
    activation: Operation
    down: Operation

    def apply(self, context: Context, values: Array) -> Array:
        def step(operation: Operation, *inputs: Array) -> Array:
            return context.rounding.at("intermediate", operation.apply(context, *inputs))

        return step(self.down, step(self.activation, step(self.gate, values), step(self.up, values)))


@dataclass(frozen=True)
class Experts(Operation):
    """The sum of the experts' results for the first input, weighted by the second. Unused experts are not read."""

    experts: tuple[Expert, ...]

    def weights(self) -> dict[str, Weight]:
        return {
            f"{index}.{part}": weight
            for index, expert in enumerate(self.experts)
            for part, operation in vars(expert).items()
            for weight in operation.core.weights().values()
        }

    def apply(self, context: Context, *inputs: Array) -> Array:
        rounding, values = context.rounding, inputs[0]
        used = is_used(inputs[1])
        weights = rounding.at("intermediate", inputs[1] * used)
        shape = (max(len(values), len(weights)), *values.shape[1:])
        if rounding is EXACT and len(values) > 1:
            # Each variant chooses for itself, so side by side they would run every expert on every row.
            weights = np.broadcast_to(weights, (*shape[:2], len(self.experts))).reshape(1, -1, len(self.experts))
            flat = replace(context, rows=np.tile(context.rows, len(values)))
            return self.apply(flat, values.reshape(1, -1, shape[2]), weights).reshape(shape)
        total = np.zeros(shape, np.float32, like=values)
        for index in np.flatnonzero(used.any(axis=(0, 1))):
            rows = np.flatnonzero(used[..., index].any(axis=0))
            result = self.experts[index].apply(replace(context, rows=context.rows[rows]), values[:, rows])
            total[:, rows] = rounding.at("intermediate", total[:, rows] + result * weights[:, rows, index, None])
        return total
