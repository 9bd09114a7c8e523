"""Bounds on the share of draws that fall beyond the likeliest few tokens, for logits that are known only roughly.

A server shows its likeliest tokens and the mass of the rest. So a distribution is a list of logits, each with the
number of tokens that have it, and every filter only lowers those numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.sampling import Filters

CUTS = np.array([1, 2, 3, 4, 6, 8])
ORDER = ("temperature", "top_k", "top_p", "min_p")
_STRAY = 1e-4  # no single draw proves anything
_COLDEST = 1e-4


@dataclass(frozen=True)
class Versions:
    """Distributions `[versions, entries]` that enclose the true one, each sorted by its own logits."""

    logits: Array
    counts: Array
    ranks: Array
    """The entry that each column was before sorting."""


def enclose(head: Array, vocabulary: int, margin: float, droppable: Array | None = None) -> Versions:
    """`head` holds the largest log-probabilities, in order, each of which may be off by `margin`.

    With `droppable`, a mask over them, the server may also drop those and all the rest by defaults of its own.
    """
    rest = max(1 - float(np.exp(head).sum()), 1e-9)
    # The rest is at one extreme a few tokens like the last, and at the other the whole vocabulary.
    sizes = [max(rest / float(np.exp(head[-1])), 1.0), max(vocabulary - len(head), 1)]
    shapes = [(np.append(head, np.log(rest / size)), np.append(np.ones(len(head)), size)) for size in sizes]
    if droppable is not None:
        shapes.append((shapes[0][0], np.append(~droppable, False).astype(float)))
    inside = np.arange(len(head) + 1) < CUTS[:, None]
    shifts = margin * np.concatenate([2.0 * inside - 1, 1 - 2.0 * inside])
    logits = np.concatenate([np.where(counts > 0, values + shifts, -np.inf) for values, counts in shapes])
    counts = np.repeat([counts for _, counts in shapes], len(shifts), axis=0)
    ranks = np.argsort(-logits, axis=1, kind="stable")
    logits = np.take_along_axis(logits, ranks, axis=1)
    return Versions(logits - logits[:, :1], np.take_along_axis(counts, ranks, axis=1), ranks)


def shares_beyond(versions: Versions, filters: Filters, order: Sequence[str] = ORDER) -> Array:
    """`[2, cuts]`: the least and the greatest chance that a draw is none of the first `CUTS` tokens."""
    counts, each = versions.counts, np.exp(versions.logits)
    for step in order:
        if step == "temperature":
            each = np.exp(versions.logits / max(filters.temperature, _COLDEST))
        elif step == "top_k" and filters.top_k:
            counts = np.clip(filters.top_k - (counts.cumsum(axis=1) - counts), 0, counts)
        elif step == "top_p" and filters.top_p < 1:
            masses = counts * each
            wanted = filters.top_p * masses.sum(axis=1, keepdims=True) - (masses.cumsum(axis=1) - masses)
            counts = np.clip(np.ceil(wanted / (each + 1e-300)), 0, counts)
        elif step == "min_p":
            counts = counts * (each >= filters.min_p)
    masses = counts * each
    beyond = np.einsum("ve,vec->vc", masses, versions.ranks[..., None] >= CUTS) / masses.sum(axis=1, keepdims=True)
    return np.array([beyond.min(axis=0) - _STRAY, beyond.max(axis=0) + _STRAY]).clip(0, 1)
