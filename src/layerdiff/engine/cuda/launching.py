"""How kernels are started: overlapped with the one before, and replayed as CUDA graphs.

An overlapped kernel starts while earlier ones still run. It may read weights at once, but must call `await_inputs`
before it reads any other value, and before it writes.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from layerdiff.errors import InputError

_KEPT_GRAPHS = 32


@triton.jit
def let_next_start(overlap: tl.constexpr) -> None:
    if overlap:
        cuda.gdc_launch_dependents()


@triton.jit
def await_inputs(overlap: tl.constexpr) -> None:
    if overlap:
        cuda.gdc_wait()


def constant(value: Any) -> Any:
    """A field of a kernel's argument that is compiled into the kernel.

    A structure that holds another must end with a constant, or Triton 3.6 loses the inner one's. Nor can it compare a
    structure that holds None with anything.
    """
    return None if value is None else tl.constexpr(value)


@cache
def overlapped(device: torch.device) -> dict[str, bool]:
    """The arguments of a launch that may overlap. Hopper brought that."""
    able = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"overlap": able, "launch_pdl": able}


@contextmanager
def within_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(f"The GPU has too little free memory. {advice}") from None


class Graphs:
    """Runs work as it is the first time, which compiles its kernels, and as a CUDA graph from then on."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, tuple[torch.cuda.CUDAGraph, Any] | None] = OrderedDict()
        self._stream = torch.cuda.Stream()

    def run(self, key: Hashable, work: Callable[[], Any]) -> Any:
        """The result of `work`, which must launch the same kernels whenever `key` is the same."""
        if key not in self._graphs:
            if len(self._graphs) == _KEPT_GRAPHS:
                self._graphs.popitem(last=False)
            self._graphs[key] = None
            return work()
        graph, result = self._graphs[key] = self._graphs[key] or self._record(work)
        self._graphs.move_to_end(key)
        graph.replay()
        return result

    def _record(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            return graph, work()
