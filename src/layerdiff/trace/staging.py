"""Holds copies of PyTorch's GPU tensors on the device, since moving each to the host at once stalls the engine."""

import os
import sys
from collections.abc import Iterator
from typing import Any

from layerdiff.errors import InputError
from layerdiff.numerics.formats import Array
from layerdiff.trace.arrays import to_stored

Entry = dict[str, Any]


class Staging:
    """Entries of the index with their values, in order of recording. It holds at most `limit` bytes."""

    def __init__(self) -> None:
        setting = os.environ.get("LAYERDIFF_STAGING_MB") or "0"
        if not setting.isdecimal():
            raise InputError(f"LAYERDIFF_STAGING_MB is {setting!r}. Set it to a whole number of megabytes.")
        self.limit = int(setting) << 20
        self.waiting: list[tuple[Entry, Any]] = []
        self._size = 0

    def has_room(self, array: Any) -> bool:
        if not self.limit:  # set by the first tensor, which is on a GPU
            torch = sys.modules["torch"]
            cached = torch.cuda.memory_reserved(array.device) - torch.cuda.memory_allocated(array.device)
            self.limit = min((torch.cuda.mem_get_info(array.device)[0] + cached) // 4, 8 << 30)
        return bool(self._size + array.nbytes <= self.limit)

    def hold(self, entry: Entry, copy: Any) -> None:
        self.waiting.append((entry, copy))
        self._size += copy.nbytes

    def drain(self) -> Iterator[tuple[Entry, Array]]:
        """Each entry with its values on the host. The device memory is freed as it goes."""
        waiting, self.waiting, self._size = self.waiting[::-1], [], 0
        # The copies were queued on whichever stream was current at the time.
        for device in {copy.device for _, copy in waiting if is_on_gpu(copy)}:
            sys.modules["torch"].cuda.synchronize(device)
        while waiting:
            entry, copy = waiting.pop()
            if is_on_gpu(copy):
                copy, type_name = to_stored(copy)
                entry |= {"type": type_name, "shape": copy.shape}
            yield entry, copy


def is_on_gpu(array: Any) -> bool:
    return getattr(array, "is_cuda", False) is True


def refuse_graph_capture(name: str) -> None:
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise InputError(f"{name} cannot be recorded inside a CUDA graph. Turn graphs off while tracing.")
