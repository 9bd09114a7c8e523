"""Values that lie in a file as they would in memory, so that any part of them can be read alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layerdiff.errors import InputError
from layerdiff.numerics.formats import STORAGE, Array, widen
from layerdiff.weights.tensor import plain_size


@dataclass(frozen=True)
class FileValues:
    """Call it for all the values, floats as float32."""

    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]
    verified: Callable[[], Array] | None = None
    """Reads all the values through the file's checksum, where it has one."""

    @property
    def end(self) -> int:
        return self.offset + plain_size(self.type, self.shape)

    def __call__(self) -> Array:
        return self.verified() if self.verified else self.part(0, math.prod(self.shape)).reshape(self.shape)

    def part(self, start: int, stop: int) -> Array:
        """A range of the flat values. Read, not mapped: mapped pages would count as memory in use."""
        stored = np.empty(min(stop, math.prod(self.shape)) - start, STORAGE[self.type])
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset + start * stored.itemsize)
            unread = stored.view(np.uint8).data
            while unread:  # one read gives at most 2 GB
                if not (count := file.readinto(unread)):
                    raise InputError(f"{self.path} is cut short. Write or copy it again.")
                unread = unread[count:]
        return widen(stored, self.type)
