"""How much a change to the graph alters what the model predicts."""

from collections.abc import Sequence

import numpy as np

from layerdiff.finding import Impact
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.plan import Changes
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import Array
from layerdiff.numerics.sampling import log_softmax

_ROWS = 32
_AT_ONCE = 5


def measure_impacts(evaluator: Evaluator, variants: Sequence[Changes]) -> list[Impact]:
    """For each set of changes alone, over positions spread through the run."""
    rows = spread_out(evaluator.run.positions, _ROWS)
    impacts = []
    for first in range(0, len(variants), _AT_ONCE):
        ((_, logits),) = evaluator.variants({"logits": rows}, [{}, *variants[first : first + _AT_ONCE]])
        impacts += [impact_of(logits[0], changed) for changed in logits[1:]]
    return impacts


def impact_of(right: Array, changed: Array) -> Impact:
    """For two sets of logits `[rows, vocabulary]`."""
    with np.errstate(all="ignore"):
        expected = log_softmax(right)
        divergence = (np.exp(expected) * (expected - log_softmax(changed))).sum(axis=-1).mean()
    agreeing = (right.argmax(axis=-1) == changed.argmax(axis=-1)) & np.isfinite(changed).all(axis=-1)
    return Impact(max(float(divergence), 0.0) if np.isfinite(divergence) else np.inf, float(agreeing.mean()))
