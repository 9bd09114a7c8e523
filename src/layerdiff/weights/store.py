"""All the tensors of a model, and the views of them that operations use."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import Rounding
from layerdiff.weights.tensor import StoredTensor


class Store:
    """Reads tensors on demand, and keeps none unless asked to."""

    block_values = 1 << 20
    """How much of a matrix a product takes at a time."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors
        self._kept: dict[tuple[str, int, int | None], Array] = {}
        self._room = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker has another working folder, and reads for itself."""
        return Store, ({name: replace(each, path=each.path.absolute()) for name, each in self.tensors.items()},)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """A range of the first axis. The result may be shared: do not write to it."""
        key = (name, start, stop)
        if key in self._kept:
            return self._kept[key]
        values = self.tensors[name].read(start, stop)
        if values.nbytes <= self._room:
            self._room -= values.nbytes
            self._kept[key] = values
        return values

    def place(self, values: Array) -> Array:
        """The values where sweeps compute: here, or on a GPU."""
        return values

    def for_sweep(self, rounding: Rounding) -> tuple["Store", Rounding]:
        """The store and the rounding that give their arrays there."""
        return self, rounding

    @contextmanager
    def keeping(self, limit: int) -> Iterator[None]:
        """Keep up to `limit` bytes of what is read, for work that runs the same layers again and again."""
        if self._room or self._kept:  # an outer block keeps them for longer
            yield
            return
        self._room = limit
        try:
            yield
        finally:
            self._room = 0
            self._kept.clear()


@dataclass(frozen=True)
class Weight:
    """A vector, or a matrix `[outputs, inputs]`, as an operation sees it."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    """The file holds `[inputs, outputs]`."""
    first: int = 0
    """The first output of this part of a fused tensor."""
    reader: Callable[[Store], Array] | None = None
    """Gives the values in place of the file."""
    order: tuple[int, ...] | None = None
    """The order in which the engine keeps the outputs, if it is another than the file's."""
    scattered: tuple[int, ...] | None = None
    """The outputs of this part of a fused tensor, where they do not follow each other."""

    @property
    def outputs(self) -> slice | list[int]:
        """Where it lies in the stored tensor."""
        return list(self.scattered) if self.scattered else slice(self.first, self.first + self.shape[0])

    def read(self, store: Store) -> Array:
        if self.order:
            return replace(self, order=None).read(store).take(self.order, axis=0)
        if self.reader:
            return self.reader(store)
        if len(self.shape) > 1 and not self.transposed and not self.scattered:
            return store.read(self.name, self.first, self.first + self.shape[0])
        values = store.read(self.name)
        return (values.T if self.transposed else values)[self.outputs]

    def blocks(self, store: Store, outputs: int) -> Iterator[Array]:
        """The first `outputs` rows, a few megabytes at a time."""
        if self.reader or self.transposed or self.order or self.scattered:
            yield self.read(store)[:outputs]
            return
        step = max(store.block_values // self.shape[1], 256)
        for start in range(0, outputs, step):
            yield store.read(self.name, self.first + start, self.first + min(start + step, outputs))

    def rows(self, store: Store, indices: Array) -> Array:
        """Some rows of a table, without reading the rest."""
        if self.reader or self.transposed or self.scattered:
            table: Array = self.read(store)[indices]
            return table
        return np.concatenate([store.read(self.name, row, row + 1) for row in (self.first + indices).tolist()])

    def viewed(self, view: Callable[[Array], Array]) -> "Weight":
        """This weight with `view` applied to its values."""
        return replace(self, reader=lambda store: view(self.read(store)), order=None)
