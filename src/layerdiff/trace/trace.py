"""What an engine recorded, under its own names and types, whatever the file format."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerdiff.numerics.formats import Array
from layerdiff.trace.file_values import FileValues


@dataclass(frozen=True)
class Record:
    """One recorded tensor."""

    name: str
    type: str
    shape: tuple[int, ...]
    load: Callable[[], Array]
    """Reads the values, floats as float32."""
    call: int | None = None
    """The forward call that made it. Without one, it covers the whole run, or the nth of its name is of call n."""
    positions: tuple[int, ...] | None = None
    """The position of each row, where the engine gave them."""
    sequence: int = 0
    step: float = 0.0
    """For values that were printed, the size of the last digit."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the engine said. `cut`: rows hold their first values only. `statistics`: what each value is."""

    @classmethod
    def holding(cls, name: str, values: Array, **fields: Any) -> "Record":
        """A record of values that are in memory already."""
        return cls(name, fields.pop("type", values.dtype.name), values.shape, lambda: values, **fields)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def ranges(self) -> Callable[[int, int], Array]:
        """A reader of ranges of the flat values. Where the file allows, it reads no more than it is asked for."""
        if isinstance(self.load, FileValues):
            return self.load.part
        flat = self.load().reshape(-1)
        return lambda start, stop: flat[start:stop]


Named = list[tuple[str, Record]]
"""Records, each with the node that it holds, or else its own name."""


@dataclass(frozen=True)
class Trace:
    origin: str
    """The path, for messages."""
    records: list[Record]
    """In order of recording."""
    calls: list[list[int]] = field(default_factory=list)
    """The token ids of each forward call, where the trace has them apart from its records."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """`engine` selects a dialect; `precision` declares the working type."""
    damage: str = ""
    """Why the trace ends early, if it does."""
    gaps: list[str] = field(default_factory=list)
    """What the writer or the reader had to leave out."""
    ordered: bool = True
    """Whether the format tells the order of recording."""
    given_calls: list[list[int]] = field(default_factory=list)
    """The input according to the user, for the dialects of formats that do not hold it."""
