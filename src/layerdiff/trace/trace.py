"""What an engine recorded, under its own names and types, whatever the file format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerdiff.numerics.formats import Array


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
    """Whatever else the engine said about it."""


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
