"""Holds copies of PyTorch's GPU tensors on the device, since moving each to the host at once stalls the engine."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from layerdiff.errors import InputError

Entry = dict[str, Any]


@dataclass(frozen=True)
class Batch:
    """Copies by name, each of which gets `entry` in the index."""

    entry: Entry
    copies: Iterable[tuple[str, Any]]
    size: int
    """In bytes."""
    device: Any
    """None for the host."""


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


def refuse_graph_capture() -> None:
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise InputError("Tensors cannot be recorded inside a CUDA graph. Turn graphs off while tracing.")
