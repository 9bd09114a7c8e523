"""The model's parameters as weights that stay in their files until an operation reads them."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Store, Weight
from layerdiff.weights.tensor import StoredTensor

_SAMPLED_ROWS = 3


@dataclass(frozen=True)
class HeldTensor(StoredTensor):
    """A tensor that no file holds in this form, such as experts that transformers stacks as it loads them."""

    values: Any = field(default=None, compare=False, repr=False)

    def raw(self, start: int = 0, stop: int | None = None) -> Array:
        rows = self.values[start:stop] if len(self.shape) > 1 else self.values.reshape(1, -1)
        data: Array = rows.contiguous().reshape(len(rows), -1).view(torch.uint8).numpy().copy()
        return data


def held(name: str, values: Tensor, beside: StoredTensor) -> HeldTensor:
    type_name, shape = str(values.dtype).removeprefix("torch."), tuple(values.shape) or (1,)
    return HeldTensor(name, type_name, shape, beside.path, 0, values.nbytes, values=values.detach())


def locate(loaded: Any, files: Store) -> tuple[dict[str, StoredTensor], dict[str, Weight]]:
    """The tensors to read from, and the weight for each parameter of a model that transformers has `loaded`."""
    tensors, weights = dict(files.tensors), dict[str, Weight]()
    by_ending: dict[tuple[object, ...], list[StoredTensor]] = {}
    for stored in files.tensors.values():
        by_ending.setdefault((stored.shape, *_numbers(stored.name)), []).append(stored)
    first_names: dict[int, str] = {}
    for name, values in loaded.named_parameters(remove_duplicate=False):
        if (first := first_names.setdefault(id(values), name)) != name:
            weights[name] = weights[first]
            continue
        # transformers renames some tensors as it loads them, and changes the values of others.
        alike = by_ending.get((tuple(values.shape), *_numbers(name)), [])
        alike = sorted(alike, key=lambda each: -_common_ending(each.name, name))
        source = next((each for each in alike if _holds(each, values)), None)
        if source is None:
            source = held(name + " (as loaded)" * (name in tensors), values, next(iter(files.tensors.values())))
            tensors[source.name] = source
        weights[name] = Weight(source.name, source.shape)
    return tensors, weights


def _numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdecimal()]


def _common_ending(first: str, second: str) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _holds(stored: StoredTensor, values: Tensor) -> bool:
    def same(found: Array, needed: Tensor) -> bool:
        return bool(torch.equal(torch.from_numpy(found).to(needed.dtype), needed))

    if values.ndim < 2:
        return values.ndim == 1 and same(stored.read(), values)
    rows = np.linspace(0, len(values) - 1, _SAMPLED_ROWS + 2).astype(int).tolist()
    return all(same(stored.read(row, row + 1), values[row : row + 1]) for row in rows)


class Shelf:
    """Reads the parameters. A fault can put other weights in their place for a while."""

    def __init__(self, store: Store, weights: Mapping[str, Weight], doubts: Mapping[str, float]) -> None:
        self.store, self.weights = store, weights
        self.doubts = doubts
        """The relative error of parameters that the engine has in a lossy form, which could not be found."""
        self._replaced: Mapping[str, Weight] = {}
        self._kept: dict[tuple[str, int | None], Array] | None = None

    @contextmanager
    def using(self, replaced: Mapping[str, Weight]) -> Iterator[None]:
        """Meanwhile, what is read once is kept."""
        self._replaced, self._kept = replaced, {}
        try:
            yield
        finally:
            self._replaced, self._kept = {}, None

    def read(self, name: str, index: int | None = None) -> Tensor:
        """A parameter, or one index of its first axis."""
        if self._kept is not None and (name, index) in self._kept:
            return torch.from_numpy(self._kept[name, index])
        weight = self._weight(name)
        if index is not None and weight.reader:
            return self.read(name)[index]
        if index is not None:
            values = weight.rows(self.store, np.array([index]))[0]
        else:
            values = weight.read(self.store) if weight.reader else self.store.read(weight.name, 0, weight.shape[0])
        values = np.ascontiguousarray(values, np.float32)
        if self._kept is not None:
            self._kept[name, index] = values
        return torch.from_numpy(values)

    def rows(self, name: str, indices: Tensor) -> Tensor:
        rows = self._weight(name).rows(self.store, indices.reshape(-1).numpy())
        return torch.from_numpy(rows).reshape(*indices.shape, -1)

    def _weight(self, name: str) -> Weight:
        return self._replaced.get(name) or self.weights[name]


class LazyParameter(Tensor):
    """Has the shape of a float32 parameter, and gets its values only for the operation that reads it."""

    path: str
    shelf: Shelf
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, path: str, shape: torch.Size, shelf: Shelf) -> "LazyParameter":
        parameter: LazyParameter = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        parameter.path, parameter.shelf = path, shelf
        return parameter

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if isinstance(first, cls) and first.ndim > 1:
            # Neither one token nor one expert is worth reading the whole tensor for.
            if func is torch.ops.aten.embedding.default:
                if args[1].min() < 0 or args[1].max() >= len(first):
                    raise IndexError(f"{first.path} has only {len(first)} rows")
                return first.shelf.rows(first.path, args[1])
            if func is torch.ops.aten.select.int and args[1] == 0:
                return first.shelf.read(first.path, args[2] % len(first))
        args, kwargs = tree_map_only(cls, lambda each: each.shelf.read(each.path).view(each.shape), (args, kwargs))
        return func(*args, **(kwargs or {}))
