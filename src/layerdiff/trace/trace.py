"""What an engine recorded, under its own names and types, whatever the file format."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.trace.file_values import FileValues
from layerdiff.weights.tensor import plain_size

_WORTH_SEEKING = 1 << 18  # values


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
    label: str = ""
    """The engine's name for it, where `name` is from the user's map."""

    @classmethod
    def holding(cls, name: str, values: Array, **fields: Any) -> "Record":
        """A record of values that are in memory already."""
        return cls(name, fields.pop("type", values.dtype.name), values.shape, lambda: values, **fields)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_file(self) -> bool:
        """Whether any part of it can be read alone."""
        return isinstance(self.load, FileValues)

    def part(self, start: int, shape: tuple[int, ...]) -> "Record":
        """A range of the flat values, as a record that is as lazy as this one."""
        if isinstance(values := self.load, FileValues):
            offset = values.offset + plain_size(values.type, (start,))
            return replace(self, shape=shape, load=replace(values, offset=offset, shape=shape, verified=None))
        return replace(self, shape=shape, load=lambda: self.ranges()(start, start + math.prod(shape)).reshape(shape))

    def take(self, blocks: int, count: int, indices: Array) -> Array:
        """Ascending `indices` of the middle axis of the values, seen as `[blocks, count, rest]`."""
        if len(indices) == count:
            return self.load().reshape(blocks, count, -1)
        if not self.in_file or self.size < _WORTH_SEEKING:
            return self.load().reshape(blocks, count, -1)[:, indices]
        read, rest = self.ranges(), self.size // (blocks * count)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        starts = [(block * count + int(run[0]), len(run)) for block in range(blocks) for run in runs]
        values = np.concatenate([read(start * rest, (start + length) * rest) for start, length in starts])
        return values.reshape(blocks, len(indices), rest)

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
