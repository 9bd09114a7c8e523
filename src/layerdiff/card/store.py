"""Keeps a model's weights on the card as they are stored, and widens them there for each use."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from layerdiff.card.arrays import CardArray, place
from layerdiff.card.noise import CardNoise
from layerdiff.engine.cuda.launching import within_memory
from layerdiff.engine.cuda.matrices import READERS, WEIGHT_TYPES, Matrix, pack
from layerdiff.engine.cuda.tiles import widen
from layerdiff.graph.operations import Embed
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import Noise, Rounding
from layerdiff.weights.store import Store
from layerdiff.weights.tensor import StoredTensor

_KEPT_SHARE = 0.7  # of the free memory; other weights are sent again for each use
_SENT_BYTES = 1 << 24


class CardStore(Store):
    """It reads onto the host, as solvers expect. Only a sweep gets the weights on the card."""

    def __init__(self, tensors: Mapping[str, StoredTensor], resident: "_Resident") -> None:
        super().__init__(tensors)
        self._resident = resident

    def place(self, values: Array) -> Any:
        return place(values, self._resident.device)

    def for_sweep(self, rounding: Rounding) -> tuple[Store, Rounding]:
        return self._resident, CardNoise(rounding, self._resident.device) if type(rounding) is Noise else rounding


@dataclass(frozen=True)
class _CardTensor(StoredTensor):
    """For the faults that rewrite a matrix's bytes and decode those."""

    device: torch.device | None = None

    def decode(self, raw: Array) -> Any:
        if self.type not in WEIGHT_TYPES or len(self.shape) != 2 or len(raw) < 2:
            return super().decode(raw)
        return CardArray(widen(pack(self.type, torch.from_numpy(raw).to(self.device)), 0, len(raw)))


class _Resident(Store):
    block_values = 1 << 27

    def __init__(
        self, tensors: Mapping[str, StoredTensor], kept: Mapping[str, Future[Matrix]], device: torch.device
    ) -> None:
        super().__init__({name: _CardTensor(**vars(each), device=device) for name, each in tensors.items()})
        self._matrices, self.device = kept, device
        self._vectors: dict[str, Any] = {}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Any:
        tensor = self.tensors[name]
        if len(tensor.shape) == 1:
            if name not in self._vectors:
                self._vectors[name] = place(tensor.read(), self.device)
            return self._vectors[name]
        stop = tensor.shape[0] if stop is None else min(stop, tensor.shape[0])
        if len(tensor.shape) > 2 or stop <= start + 1:  # a row of a table is not worth a kernel
            return tensor.read(start, stop)
        if name in self._matrices:
            return CardArray(widen(self._matrices[name].result(), start, stop))
        return CardArray(widen(_send(tensor, start, stop, self.device), 0, stop - start))


def _send(tensor: StoredTensor, start: int, stop: int, device: torch.device) -> Matrix:
    """A type that has no kernel is widened on the host."""
    known, step = tensor.type in WEIGHT_TYPES, max(_SENT_BYTES * tensor.shape[0] // tensor.size, 1)
    read = tensor.raw if known else tensor.read
    parts = []
    for first in range(start, stop, step):
        rows = torch.from_numpy(read(first, min(first + step, stop))).view(torch.uint8)
        parts.append(rows.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else rows)
    return pack(tensor.type if known else "float32", torch.cat(parts))


@contextmanager
def card_store(model: Model, device: torch.device) -> Iterator[CardStore]:
    """The matrices start on their way at once, in the order of their use."""
    tensors, room = model.store.tensors, _free_bytes(device) * _KEPT_SHARE
    operations = [node.operation for node in model.graph if not isinstance(node.operation, Embed)]
    names = [weight.name for each in operations for weight in each.weights().values()]
    kept, pool = {}, ThreadPoolExecutor(READERS)
    for tensor in (tensors[name] for name in dict.fromkeys(names) if len(tensors[name].shape) == 2):
        room -= tensor.size if tensor.type in WEIGHT_TYPES else 4 * tensor.shape[0] * tensor.shape[1]
        if room > 0:
            kept[tensor.name] = pool.submit(_send, tensor, 0, tensor.shape[0], device)
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "ieee"  # the caller may have allowed TF32
    try:
        with within_memory("Free some, use a shorter input, or leave out --device cuda."):
            yield CardStore(tensors, _Resident(tensors, kept, device))
    finally:
        products.fp32_precision = before
        pool.shutdown(cancel_futures=True)


def _free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()  # of what an engine left behind
    return torch.cuda.mem_get_info(device)[0]
