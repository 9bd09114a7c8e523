"""Holds copies of PyTorch's GPU tensors on the device, since moving each to the host at once stalls the engine."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from layerdiff.errors import InputError
from layerdiff.numerics.formats import Array
from layerdiff.trace.arrays import to_stored

Entry = dict[str, Any]

_PIECE_VALUES = 1 << 23


@dataclass(frozen=True)
class Batch:
    """Copies by name, each of which gets `entry` in the index."""

    entry: Entry
    copies: Iterable[tuple[str, Any]]
    size: int
    """In bytes."""
    device: Any
    """None for the host."""


@dataclass(frozen=True)
class Snapshot:
    """A copy of an array on the host, of any library."""

    values: Array
    type: str

    @classmethod
    def of(cls, array: Any) -> "Snapshot":
        values, type_name = to_stored(array)
        return cls(values.copy(), type_name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


class Staging:
    """Batches in order of recording, of at most `limit` bytes in all."""

    def __init__(self) -> None:
        setting = os.environ.get("LAYERDIFF_STAGING_MB") or "0"
        if not setting.isdecimal():
            raise InputError(f"LAYERDIFF_STAGING_MB is {setting!r}. Set it to a whole number of megabytes.")
        self.limit = int(setting) << 20
        self.waiting: list[Batch] = []
        self._size = 0

    def has_room(self, size: int, device: Any) -> bool:
        if not self.limit:  # set by the first batch, which is on a GPU
            self.limit = min(sys.modules["torch"].cuda.mem_get_info(device)[0] // 4, 8 << 30)
        return self._size + size <= self.limit

    def hold(self, batch: Batch) -> None:
        self.waiting.append(batch)
        self._size += batch.size

    def drain(self) -> Iterator[Batch]:
        """Each batch, once its copies are made. The device memory is freed as it goes."""
        waiting, self.waiting, self._size = self.waiting[::-1], [], 0
        # The copies were queued on whichever stream was current at the time.
        for device in {batch.device for batch in waiting} - {None}:
            sys.modules["torch"].cuda.synchronize(device)
        while waiting:
            yield waiting.pop()


def gpu_of(array: Any) -> Any:
    """The CUDA device of a PyTorch tensor, or None."""
    return array.device if getattr(array, "is_cuda", False) is True else None


def stored_pieces(array: Any) -> Iterator[tuple[Array, str]]:
    """As `to_stored`, in pieces. From a GPU they pass through pinned memory, which PyTorch uses again."""
    if isinstance(array, Snapshot):
        yield array.values, array.type
    elif device := gpu_of(array):
        for piece in array.detach().reshape(-1).split(_PIECE_VALUES):
            pinned = piece.to("cpu", non_blocking=True)
            sys.modules["torch"].cuda.current_stream(device).synchronize()
            yield to_stored(pinned)
    else:
        yield to_stored(array)


def refuse_graph_capture() -> None:
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise InputError("Tensors cannot be recorded inside a CUDA graph. Turn graphs off while tracing.")
