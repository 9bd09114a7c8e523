"""Reference operations that let tokens see each other. A row of scores or probabilities is `[heads * keys]`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layerdiff.graph.node import Context, Operation
from layerdiff.graph.operations import soft_cap
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array

Visibility = Callable[[Run, Array, Array], Array]
"""Says, for query rows `[rows, 1]` and key rows `[keys]`, which keys each query sees."""


def by_head(values: Array, heads: int) -> Array:
    """`[lanes, rows, heads * size]` as `[lanes, heads, rows, size]`."""
    return values.reshape(*values.shape[:2], heads, -1).swapaxes(1, 2)


def by_row(values: Array) -> Array:
    """`[lanes, heads, rows, size]` as `[lanes, rows, heads * size]`."""
    return values.swapaxes(1, 2).reshape(len(values), values.shape[2], -1)


def grouped(heads: int, kv_heads: int) -> tuple[int, ...]:
    """The KV head that each query head reads in grouped-query attention."""
    return tuple(head // (heads // kv_heads) for head in range(heads))


@dataclass(frozen=True)
class Cache(Operation):
    """Keys or values as attention reads them."""

    @property
    def copies(self) -> bool:
        return True

    def apply(self, context: Context, *inputs: Array) -> Array:
        return context.rounding.at("cache", inputs[0])


@dataclass(frozen=True)
class Attending(Operation):
    """Reads the cache, its second input, through `head_map`."""

    head_size: int
    head_map: tuple[int, ...]

    @property
    def spanning(self) -> tuple[int, ...]:
        return (1,)

    def cached(self, values: Array) -> Array:
        """The cache as `[lanes, query heads, keys, head size]`."""
        return by_head(values, values.shape[-1] // self.head_size)[:, self.head_map]


@dataclass(frozen=True)
class Scores(Attending):
    """Scaled products of queries and keys, not masked."""

    scale: float
    cap: float | None = None
    """A soft cap, after the scale."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        rounding = context.rounding
        queries = rounding.terms("partial_sum", rounding.at("query", inputs[0]), self.head_size)
        products = by_head(queries, len(self.head_map)) @ self.cached(inputs[1]).swapaxes(2, 3)
        return soft_cap(context, rounding.at("intermediate", by_row(products)) * np.float32(self.scale), self.cap)


@dataclass(frozen=True)
class Softmax(Operation):
    """Causal mask and softmax."""

    heads: int
    window: int | None = None
    """The number of most recent keys that a query sees, its own included."""
    visibility: Visibility | None = None
    """Takes the place of the causal mask and the window."""
    sees_later_keys: bool = False

    @property
    def looks_ahead(self) -> bool:
        return self.sees_later_keys

    def visible(self, run: Run, rows: Array, keys: int) -> Array:
        """`[rows, keys]`"""
        query, key = rows[:, None], np.arange(keys)
        if self.visibility:
            seen: Array = self.visibility(run, query, key) & (
                key < (run.call_stop[query] if self.sees_later_keys else query + 1)
            )
        else:
            seen = (key <= query) & (key > query - (self.window or len(run)))
        return seen

    def apply(self, context: Context, *inputs: Array) -> Array:
        scores = inputs[0].reshape(*inputs[0].shape[:2], self.heads, -1)
        scores = np.where(self.visible(context.run, context.rows, context.keys)[:, None], scores, -np.inf)
        probabilities = self.normalise(context, scores)
        return probabilities.reshape(*probabilities.shape[:2], -1)

    def normalise(self, context: Context, scores: Array) -> Array:
        """Probabilities for masked scores `[lanes, rows, heads, keys]`."""
        rounding = context.rounding
        largest = np.maximum(scores.max(axis=-1, keepdims=True), np.finfo(np.float32).min)
        weights = rounding.at("intermediate", np.exp(rounding.at("intermediate", scores - largest)))
        total = rounding.at("intermediate", rounding.positive_sum(weights))
        probabilities: Array = weights / np.maximum(total, np.finfo(np.float32).tiny)
        return probabilities


@dataclass(frozen=True)
class Mix(Attending):
    """Values weighted by probabilities."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        rounding = context.rounding
        probabilities = rounding.terms("mix_sum", rounding.at("probability", inputs[0]), context.keys)
        values = self.cached(inputs[1])
        mixed = rounding.terms("mix_sum", by_row(by_head(probabilities, len(self.head_map)) @ values), context.keys)
        if least := rounding.least_share("mix_sum"):
            # A long context has many faint keys. What a narrow sum swallows of them adds up instead of cancelling.
            faint = inputs[0][:1] * (inputs[0][:1] < least)
            return rounding.moved(mixed, by_row(by_head(faint, len(self.head_map)) @ values[:1]) / 4)  # all is 4 sigma
        return mixed
