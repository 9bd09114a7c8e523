"""Chooses each token from the logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.sampling import Filters, log_softmax, penalise_repetition

_BUCKET = 256


class InferenceFailed(ArithmeticError):
    """The logits say nothing about which token comes next."""


@dataclass(frozen=True)
class Choice:
    id: int
    logprob: float | None = None
    """The model's own, before any filter."""
    likeliest: tuple[tuple[int, float], ...] = ()
    """Ids with their log-probabilities, the likeliest first."""


def scored(token: int, logits: Array, alternatives: int) -> Choice:
    logprobs = log_softmax(logits)
    count = min(alternatives, len(logits))
    top = np.sort(np.argpartition(logits, -count)[len(logits) - count :])
    top = top[np.argsort(-logits[top], kind="stable")]
    return Choice(token, float(logprobs[token]), tuple(zip(top.tolist(), logprobs[top].tolist(), strict=True)))


class Sampler:
    """The state of one generation. `logprobs` is the number of alternatives to report, if any are wanted."""

    def __init__(self, filters: Filters, seed: int | None, prompt: Sequence[int], logprobs: int | None = None) -> None:
        self.filters, self.logprobs = filters, logprobs
        self.random = np.random.default_rng(seed)
        self.seen = set(prompt)

    def choose(self, logits: Array) -> Choice:
        token = int(logits.argmax())  # which is the first NaN, if there is one
        if not np.isfinite(logits[token]):
            raise InferenceFailed(f"The logit of id {token} is {logits[token]}")
        penalty = self.filters.repetition_penalty
        seen = list(self.seen) if penalty != 1 else []
        if self.filters.temperature:
            ids, chances = self.filters.candidates(logits, seen)
            token = int(ids[self._draw(chances)])
        elif seen:
            token = int(penalise_repetition(logits, seen, penalty).argmax())
        self.seen.add(token)
        return Choice(token) if self.logprobs is None else scored(token, logits, self.logprobs)

    def _draw(self, probabilities: Array) -> int:
        """A bucket, and then a place within it: a running sum over the whole vocabulary takes ten times as long."""
        start = _BUCKET * self._pick(np.add.reduceat(probabilities, np.arange(0, len(probabilities), _BUCKET)))
        return start + self._pick(probabilities[start : start + _BUCKET])

    def _pick(self, weights: Array) -> int:
        totals = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(totals, (1 - self.random.random()) * totals[-1]))
