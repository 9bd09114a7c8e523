"""Finds a model's parameters in a GGUF file that was converted from it, so that quantisation is not taken for a fault.

Converters rename, split, fuse, transpose and reorder tensors, each in its own way. So rows are found by their values,
and the `gguf` package's names only say where to look first.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import gguf
import numpy as np

from layerdiff.errors import InputError
from layerdiff.models.files import ModelFiles
from layerdiff.numerics.formats import BFLOAT16, FLOAT16, Array
from layerdiff.weights.stacks import stack_name
from layerdiff.weights.store import Store, Weight
from layerdiff.weights.tensor import StoredTensor, quantisation_spread

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_COLUMNS = 256
_FEWEST_COLUMNS = 16  # shorter rows resemble each other by chance, and no converter quantises them
_SEARCHED_ROWS = 512
_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class FileRows:
    """Where a file holds each row of a parameter: of its transpose, if that is `turned`."""

    tensors: tuple[tuple[str, bool], ...]
    """Each with whether its last two axes are the other way round."""
    which: Array
    rows: Array
    turned: bool = False

    def read(self, shape: tuple[int, ...], store: Store) -> Array:
        values = np.empty((len(self.rows), shape[-1 - self.turned]), np.float32)
        for index, (name, swapped) in enumerate(self.tensors):
            values[self.which == index] = _as_rows(store.read(name), swapped)[self.rows[self.which == index]]
        return values.reshape(*shape[:-2], shape[-1], -1).swapaxes(-1, -2) if self.turned else values.reshape(shape)


@dataclass
class Placement:
    store: Store
    weights: dict[str, Weight]
    found: dict[str, FileRows] = field(default_factory=dict)
    originals: dict[str, StoredTensor] = field(default_factory=dict)
    """By the names of the file's matrices that are plain copies."""
    missing: list[str] = field(default_factory=list)
    """The matrices that were not found."""
    doubts: dict[str, float] = field(default_factory=dict)
    """For a matrix that was not found, the relative error of the lossiest tensor that it could be."""


def place_weights(original: Store, weights: Mapping[str, Weight], files: ModelFiles, source: str) -> Placement:
    """`weights` read the `original`. Those of the result read the file, where its matrices could be found."""
    placement = Placement(Store({**original.tensors, **files.store.tensors}), dict(weights))
    tensors: dict[str, list[StoredTensor]] = defaultdict(list)
    for name, tensor in files.store.tensors.items():
        if stack_name(name) == name:
            tensors[_layer(name)].append(tensor)
    missing, used = placement.missing, set[str]()
    for path, weight in weights.items():
        named = _usual_names().get(_LAYER.sub("{bid}", path).removesuffix(".weight").removesuffix(".bias"), ())
        candidates = sorted(tensors[_layer(path)], key=lambda each: _stem(each.name) not in named)
        if len(weight.shape) == 1:
            found = _find_vector(original.read(weight.name), candidates, named)
        elif min(weight.shape[-2:]) > 1 and max(weight.shape[-2:]) >= _FEWEST_COLUMNS:
            found = _find_matrix(placement, path, original, candidates, used)
            found = found or _find_zeroed(placement, path, [each for each in candidates if _stem(each.name) in named])
            missing += [path] * (found is None)
        else:
            continue
        if found:
            placement.found[path] = found
            used.update(name for name, _ in found.tensors)
    if 2 * len(missing) > sum(len(each.shape) > 1 for each in weights.values()):
        raise InputError(
            f"{files.path} is not a conversion of {source}: it does not hold {missing[0]}, nor most other matrices. "
            "Pass as --original the model that it was made from."
        )
    for path in missing:
        if doubt := max((_loss(each) for each in tensors[_layer(path)] if each.name not in used), default=0.0):
            placement.doubts[path] = doubt
    return placement


def _layer(name: str) -> str:
    return match[0] if (match := _LAYER.search(name)) else ""


def _stem(name: str) -> str:
    return _LAYER.sub("{bid}", name).rpartition(".")[0]


@cache
def _usual_names() -> dict[str, set[str]]:
    """For a module, GGUF's names in any architecture: the package may not know the file's yet."""
    names: dict[str, set[str]] = defaultdict(set)
    for table in (gguf.TensorNameMap.mappings_cfg, gguf.TensorNameMap.block_mappings_cfg):
        for kind, modules in table.items():
            for module in modules:
                names[module].add(gguf.TENSOR_NAMES.get(kind, ""))
    return names


def _loss(tensor: StoredTensor) -> float:
    if tensor.block > 1:
        return quantisation_spread(8 * tensor.size / math.prod(tensor.shape))
    return {"float16": FLOAT16.spread, "bfloat16": BFLOAT16.spread}.get(tensor.type, 0.0)


def _whole(tensor: StoredTensor, rows: int) -> FileRows:
    return FileRows(((tensor.name, False),), np.zeros(rows, np.intp), np.arange(rows))


def _find_vector(values: Array, candidates: Sequence[StoredTensor], named: Sequence[str] | set[str]) -> FileRows | None:
    """Files keep vectors in float32, and add 1 to the weights of norms that would add it themselves."""
    same = [
        each
        for each in candidates
        if each.shape == values.shape
        and any(np.allclose(each.read(), values + offset, 1e-6, 1e-7) for offset in (0, 1))
    ]
    if len(same) > 1:
        same = [each for each in same if _stem(each.name) in named]
    return _whole(same[0], len(values)) if len(same) == 1 else None


def _find_matrix(
    placement: Placement, path: str, original: Store, candidates: Sequence[StoredTensor], used: set[str]
) -> FileRows | None:
    weight = placement.weights[path]
    for tensor in candidates:
        if tensor.shape[1:] == weight.shape[1:] and _is_copy(tensor, original.tensors[weight.name]):
            if tensor.shape == weight.shape:
                placement.weights[path] = Weight(tensor.name, tensor.shape)
            elif not _layer(path):  # a converter may pad the vocabulary, or trim it
                reader = partial(_with_first_rows, weight, tensor.name)
                placement.weights[path] = Weight(tensor.name, weight.shape, reader=reader)
            else:
                continue
            placement.originals[tensor.name] = original.tensors[weight.name]
            return _whole(tensor, min(tensor.shape[0], weight.shape[0]))
    values = original.read(weight.name)
    free = [each for each in candidates if each.name not in used and len(each.shape) > 1]
    for turned in (False, True):
        if found := _search(_as_rows(values, turned), free, turned):
            # A weight's name says how its product rounds.
            coarsest = max((placement.store.tensors[name] for name, _ in found.tensors), key=_loss)
            placement.weights[path] = Weight(coarsest.name, weight.shape, reader=partial(found.read, weight.shape))
            return found
    return None


def _find_zeroed(placement: Placement, path: str, named: Sequence[StoredTensor]) -> FileRows | None:
    """No converter means to write only zeros under a matrix's name, so that counts as a faulty copy."""
    weight = placement.weights[path]
    tensor = next((each for each in named if each.shape == weight.shape and not each.read().any()), None)
    if tensor is None:
        return None
    placement.weights[path] = Weight(tensor.name, tensor.shape)
    placement.originals[tensor.name] = placement.store.tensors[weight.name]
    return _whole(tensor, tensor.shape[0])


def _with_first_rows(weight: Weight, name: str, store: Store) -> Array:
    values, first = weight.read(store).copy(), store.read(name, 0, weight.shape[0])
    values[: len(first)] = first
    return values


def _as_rows(values: Array, swapped: bool) -> Array:
    turned = values.swapaxes(-1, -2) if swapped else values
    return turned.reshape(-1, turned.shape[-1])


def _close(found: Array, needed: Array, loss: Array | float) -> Array:
    """For each row, whether it is the other after a quantisation that loses about `loss`."""
    error, size = (np.linalg.norm(each, axis=-1) for each in (found - needed, needed))
    # The smallest rows of a table vanish in float16.
    close: Array = error <= np.minimum(4 * loss + 1e-6, 0.7) * size + 1e-5 * (loss > 0)
    return close


def _is_copy(tensor: StoredTensor, source: StoredTensor) -> bool:
    count = min(tensor.shape[0], source.shape[0])
    sampled = _SAMPLED_ROWS if len(source.shape) == 2 else 1
    rows = np.union1d(np.arange(min(count, sampled)), np.linspace(0, count - 1, sampled).astype(int)).tolist()
    found, needed = (np.concatenate([each.read(row, row + 1) for row in rows]) for each in (tensor, source))
    return bool(_close(found, needed, _loss(tensor)).mean() > 0.9)


def _search(needed: Array, candidates: Sequence[StoredTensor], turned: bool) -> FileRows | None:
    """Find each of the rows `[rows, columns]`. Most follow the row before them, which spares the search."""
    views = list(_views(candidates, needed.shape[1]))
    if not views or needed.shape[1] < _FEWEST_COLUMNS:
        return None
    parts = [_as_rows(tensor.read(), swapped)[:, :_COLUMNS].copy() for tensor, swapped in views]
    table, needed = np.concatenate(parts), needed[:, :_COLUMNS]
    which = np.repeat(np.arange(len(views)), [len(part) for part in parts])
    losses, squares = np.array([_loss(tensor) for tensor, _ in views])[which], np.vecdot(table, table)
    found, done, at_once = np.empty(len(needed), np.intp), 0, 1
    while done < len(needed):
        stop = min(done + at_once, len(needed))
        found[done:stop] = (squares - 2 * needed[done:stop] @ table.T).argmin(axis=1)
        if not _close(table[found[done:stop]], needed[done:stop], losses[found[done:stop]]).all():
            return None
        following = np.arange(found[stop - 1] + 1, len(table))[: min(len(needed) - stop, 8 * _SEARCHED_ROWS)]
        holds = _close(table[following], needed[stop : stop + len(following)], losses[following])
        run = int(np.append(holds, False).argmin())
        found[stop : stop + run], done = following[:run], stop + run
        at_once = 1 if run > _SAMPLED_ROWS else min(4 * at_once, _SEARCHED_ROWS)
    chosen, order = np.unique(which[found], return_inverse=True)
    starts = np.searchsorted(which, which[found])
    return FileRows(tuple((views[each][0].name, views[each][1]) for each in chosen), order, found - starts, turned)


def _views(candidates: Sequence[StoredTensor], columns: int) -> Iterator[tuple[StoredTensor, bool]]:
    for tensor in candidates:
        if tensor.shape[-1] == columns:
            yield tensor, False
        if tensor.shape[-2] == columns and len(tensor.shape) > 2:  # as the key half of latent attention is kept
            yield tensor, True
