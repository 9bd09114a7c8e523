"""How far two healthy engines may be apart, when nothing can be replayed.

Rounding error grows slowly from one tensor to the next and levels off, while a fault makes it jump. So the limit
follows the largest error so far, between a floor and a ceiling that the coarser side's precision sets.
"""

from dataclasses import dataclass

from layerdiff.analysis.diff.measuring import Measures
from layerdiff.errors import InputError
from layerdiff.numerics.formats import format_named

JUMP = 6.0
ROW_FACTOR = 5.0

_BOUNDS = {
    "float32": (5e-5, 5e-4),
    "tf32": (0.01, 0.04),
    "float16": (0.01, 0.04),
    "bfloat16": (0.06, 0.25),
    "q8": (0.1, 0.3),
}


@dataclass
class Limits:
    precision: str
    sparse: bool
    """Many operations lie between two tensors, so a large step proves nothing."""
    largest: float = 0.0
    """The largest error among the tensors so far that agreed."""

    @property
    def current(self) -> float:
        floor, ceiling = _BOUNDS[self.precision]
        return ceiling if self.sparse else min(max(floor, JUMP * self.largest), ceiling)

    def allowed(self, measures: Measures, step: float) -> float:
        """The limit on this tensor's error. `step` is the last printed digit."""
        if measures.whole_numbers:
            return 0.0
        return self.current + step * measures.sensitivity


def within(measures: Measures, limit: float) -> bool:
    """The whole tensor, its worst row and its worst value must all be."""
    peak = max(measures.spreads[1].max, -measures.spreads[1].min)
    sizes = measures.error, measures.worst_row / ROW_FACTOR, measures.linf / (peak or 1.0) / ROW_FACTOR
    return not measures.not_finite and max(sizes) <= limit


def precision_named(name: str) -> str:
    try:
        return "q8" if name.lower() in ("q8", "q8_0") else format_named(name).name
    except InputError:
        raise InputError(f"Unknown precision {name!r}. Use {', '.join(_BOUNDS)}.") from None


def explaining(error: float) -> str | None:
    """The finest precision at which a jump to `error` would be rounding."""
    return next((name for name, (floor, _) in _BOUNDS.items() if name != "tf32" and error <= floor / 4), None)
