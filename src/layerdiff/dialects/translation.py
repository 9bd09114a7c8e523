"""What a dialect makes of a trace."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

from layerdiff.graph.plan import Changes
from layerdiff.numerics.precision import Precision
from layerdiff.trace.trace import Record


@dataclass(frozen=True)
class Translation:
    records: list[tuple[str, Record]]
    """Each record with the node that it holds. Those under a name that is no node are reported as left out."""
    precision: Precision | None = None
    """How this engine is known to round."""
    notes: list[str] = field(default_factory=list)
    changes: Changes = field(default_factory=dict)
    """Where the model leaves engines a choice, the one that this engine made."""


def split_columns(record: Record, widths: list[int]) -> list[Record]:
    """The parts of the result of a fused projection. There are none unless `widths` cover it."""
    if record.shape[-1:] != (sum(widths),):
        return []

    def part(start: int, size: int) -> Record:
        return replace(record, shape=(*record.shape[:-1], size), load=lambda: record.load()[..., start : start + size])

    return list(map(part, accumulate(widths, initial=0), widths))
