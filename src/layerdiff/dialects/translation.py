"""What a dialect makes of a trace."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

from layerdiff.errors import InputError
from layerdiff.graph.plan import Changes
from layerdiff.models.model import Model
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


def require_width(model: Model, node: str, width: int) -> None:
    """For formats that state a row's whole width, which would otherwise be taken for its first columns."""
    if node in model.graph and width != model.graph[node].width:
        raise InputError(
            f"The trace is of another model than --model: {node} is {width} wide, not {model.graph[node].width}. "
            "Pass the model that the engine ran."
        )


def split_columns(record: Record, widths: list[int]) -> list[Record]:
    """The parts of the result of a fused projection. There are none unless `widths` cover it."""
    if record.shape[-1:] != (sum(widths),):
        return []

    def part(start: int, size: int) -> Record:
        return replace(record, shape=(*record.shape[:-1], size), load=lambda: record.load()[..., start : start + size])

    return list(map(part, accumulate(widths, initial=0), widths))
