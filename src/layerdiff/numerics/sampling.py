"""The filters between logits and a sampled token. Each maps logits `[vocabulary]` to new ones, -inf where dropped."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerdiff.numerics.formats import Array


def softmax(logits: Array) -> Array:
    """Over the last axis, in the type of `logits`."""
    with np.errstate(all="ignore"):
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        probabilities: Array = weights / weights.sum(axis=-1, keepdims=True, dtype=np.float64).astype(weights.dtype)
    return probabilities


def log_softmax(logits: Array) -> Array:
    """Over the last axis, in float64."""
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
        result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def penalise_repetition(logits: Array, seen: Sequence[int] | Array, penalty: float) -> Array:
    """Divide the positive logits of `seen` ids by `penalty` and multiply the others, once however often each came."""
    if penalty == 1 or not len(seen):
        return logits
    ids, result = np.asarray(seen), logits.copy()
    penalty = max(penalty, 1e-6)  # 0 is allowed, and must not give infinities
    result[ids] = np.where(logits[ids] > 0, logits[ids] / penalty, logits[ids] * penalty)
    return result


def apply_temperature(logits: Array, temperature: float) -> Array:
    """At 0, only the first largest logit stays. Otherwise the largest becomes 0, so that nothing overflows."""
    if temperature == 0:
        return np.where(np.arange(len(logits)) == logits.argmax(), logits, -np.inf)
    with np.errstate(all="ignore"):
        scaled: Array = (logits - logits.max()) / max(temperature, 1e-30)
    return scaled


def keep_top_k(logits: Array, count: int) -> Array:
    """Keep the `count` largest, and any that tie with the last. 0 keeps all."""
    if not 0 < count < len(logits):
        return logits
    return _at_least(logits, np.partition(logits, -count)[-count])


def keep_top_p(logits: Array, mass: float) -> Array:
    """Keep the fewest likeliest ids, at least one, whose probabilities reach `mass`, and any that tie with the last."""
    if mass >= 1:
        return logits
    probabilities = softmax(logits)
    # Ids below this bound hold less than 1 - mass together, and leaving them out spares most of the sort.
    likely = np.sort(logits[probabilities >= min((1 - mass) / len(logits), probabilities.max())])[::-1]
    totals = np.cumsum(np.exp(likely - likely[0]), dtype=np.float64) * probabilities.max()
    return _at_least(logits, likely[min(int(np.searchsorted(totals, mass)), len(likely) - 1)])


def keep_min_p(logits: Array, share: float) -> Array:
    """Keep the ids whose probability is at least `share` of the largest."""
    return _at_least(logits, logits.max() + np.log(share)) if share > 0 else logits


def _at_least(logits: Array, bound: float) -> Array:
    return np.where(logits >= bound, logits, -np.inf)


@dataclass(frozen=True)
class Filters:
    """A sampler's settings, in the order in which they apply. That is also transformers' order."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def candidates(self, logits: Array, seen: Sequence[int] | Array = ()) -> tuple[Array, Array]:
        """The ids that stay and their chances, after the ids `seen` in the prompt and the output so far."""
        logits = apply_temperature(penalise_repetition(logits, seen, self.repetition_penalty), self.temperature)
        ids = np.arange(len(logits))
        filters = partial(keep_top_k, count=self.top_k), partial(keep_top_p, mass=self.top_p)
        for keep in (*filters, partial(keep_min_p, share=self.min_p)):
            if (filtered := keep(logits)) is not logits:
                kept = np.flatnonzero(filtered > -np.inf)  # so that the later filters have little to do
                ids, logits = ids[kept], logits[kept]
        return ids, softmax(logits)

    def probabilities(self, logits: Array, seen: Sequence[int] | Array = ()) -> Array:
        """The chance `[vocabulary]` of each id."""
        ids, chances = self.candidates(logits, seen)
        result = np.zeros(len(logits), chances.dtype)
        result[ids] = chances
        return result
