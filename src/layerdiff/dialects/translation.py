"""What a dialect makes of a trace."""

from dataclasses import dataclass, field

from layerdiff.numerics.precision import Precision
from layerdiff.trace.trace import Record


@dataclass(frozen=True)
class Translation:
    records: list[tuple[str, Record]]
    """Each record with the node that it holds. Those under a name that is no node are reported as left out."""
    precision: Precision | None = None
    """How this engine is known to round."""
    notes: list[str] = field(default_factory=list)
