"""Whether an error holds a given pattern, or resembles it by chance.

Errors are far from independent. All the logits of a token can shift together, and all tokens can share the error of
one weight or of one cached value. So what chance can do is measured on random errors of the same make.
"""

from dataclasses import dataclass

import numpy as np

from layerdiff.numerics.formats import Array

_TINY = 1e-150
_PRIOR = 8  # draws' worth of belief that a token is like the others


@dataclass(frozen=True)
class Resemblance:
    correlation: float
    significance: float
    """In standard errors."""
    power: float
    """The significance that it would have if the error held all of the pattern."""


def resemblances(error: Array, patterns: Array, draws: Array, places: Array) -> list[Resemblance]:
    """For an error `[rows, columns]` and each of several patterns, all in float64.

    `draws` are random errors `[draws, drawn rows, columns]`, and `places` says which of their rows the error's are.
    """
    teaching, testing = np.array_split(draws / _sizes(draws), 2)
    # A few directions hold much of every error. They are scaled down, or they would drown the evidence of the rest.
    _, strengths, directions = np.linalg.svd(np.concatenate(teaching), full_matrices=False)
    count = len(strengths) // 4
    surplus = 1 - strengths[count] / (strengths[:count] + _TINY)
    error, patterns, testing = (
        each - (each @ directions[:count].T * surplus) @ directions[:count] for each in (error, patterns, testing)
    )
    patterns /= np.maximum(_sizes(patterns), _sizes(error))
    error /= _sizes(error)
    loads = testing / _sizes(testing) @ error.T
    # Each token also has directions of its own, in which the model magnifies any error.
    own = np.square(loads[:, places, np.arange(len(places))]) / (np.square(loads).mean() + _TINY)
    loads = np.concatenate(loads) * np.sqrt(max((own.sum() + _PRIOR) / (own.size + _PRIOR), 1))

    def resemblance(pattern: Array) -> Resemblance:
        overlap, energy = np.vdot(error, pattern), np.vdot(pattern, pattern)
        # Over patterns whose rows are as much alike as this one's, and point where random errors do.
        chance = np.sqrt(np.vdot(loads, loads @ (pattern @ pattern.T)) / len(loads)) + _TINY
        correlation = overlap / np.sqrt(len(error) * energy + _TINY)
        # The likelihood ratio, by which a close match counts however few the values are.
        closeness = np.sqrt(-np.log1p(-square) / square) if (square := min(correlation**2, 1 - 1e-9)) else 1
        return Resemblance(correlation, overlap / chance * closeness, energy / chance)

    return [resemblance(each) for each in patterns]


def _sizes(rows: Array) -> Array:
    sizes: Array = np.linalg.norm(rows, axis=-1, keepdims=True) + _TINY
    return sizes
