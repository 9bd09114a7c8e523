"""Recognises bytes that are not the numbers they are declared to be."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.faults.described import DESCRIBED
from layerdiff.numerics.formats import Array

SAMPLE = 64
"""The number of leading values that are enough to recognise each kind."""


@dataclass(frozen=True)
class Corruption:
    id: str
    telling: bool
    """Arithmetic gives no such values, however wrong it is."""


POINTERS = Corruption("pointers", telling=True)
HALVES = Corruption("halves_as_floats", telling=True)
GARBAGE = Corruption("garbage", telling=False)


def find_corrupt(heads: Mapping[str, Array], printed: Mapping[str, Array], names: list[str]) -> dict[str, Corruption]:
    """What is wrong with which of `names`, from the first float32 values of some and the printed rows of others."""
    full = [name for name, head in heads.items() if len(head) == SAMPLE]
    doubtful = _may_be_corrupt(np.stack([heads[name] for name in full])) if full else ()
    cleared = {name for name, doubt in zip(full, doubtful, strict=True) if not doubt}
    kinds = {name: _corruption(head[None], False) for name, head in heads.items() if name not in cleared}
    kinds |= {name: _corruption(rows, True) for name, rows in printed.items()}
    if 2 * sum(kind is HALVES for kind in kinds.values()) > len(names):
        return dict.fromkeys(names, HALVES)  # masks and zeros hide it in the rest
    return {name: kind for name in names if (kind := kinds.get(name))}


def _corruption(samples: Array, printed: bool) -> Corruption | None:
    """`samples` is `[pieces, values]`, each piece the start of a buffer."""
    pairs = np.ascontiguousarray(samples[:, : samples.shape[1] // 2 * 2]).reshape(-1, 2)
    if not len(pairs):
        return None
    if _printed_pointers(pairs) if printed else _pointers(pairs):
        return POINTERS
    if not printed and _halves(pairs.reshape(-1)):
        return HALVES
    sizes = np.abs(samples)
    return GARBAGE if min((sizes > 1e12).mean(), (sizes < 1e-12).mean()) > 0.15 else None


def _may_be_corrupt(samples: Array) -> Array:
    """A quick test of all `[tensors, values]` at once, which nearly every healthy tensor passes."""
    sizes = np.abs(samples)
    extreme = ((sizes > 1e12) | ((sizes > 0) & (sizes < 1e-38))).any(axis=1)
    doubtful: Array = extreme | _alike_halves(samples.view(np.uint32))
    return doubtful


def report_corruption(corrupt: Mapping[str, Corruption], result: SideResult) -> None:
    for kind in dict.fromkeys(corrupt.values()):
        names = [name for name, each in corrupt.items() if each is kind]
        fault = DESCRIBED[f"capture.{kind.id}"]
        result.add_capture_fault(kind.id, fault.explanation, fault.fix, names, "these values are not the engine's")


def _pointers(pairs: Array) -> bool:
    """A 64-bit heap or stack address is aligned, and its upper word is a small number that others share."""
    lower, upper = pairs.view(np.uint32).T
    uppers = upper[(upper >= 0x5500) & (upper <= 0xFFFF) & (lower % 8 == 0) & (lower > 0xFFFF)]
    return len(uppers) > len(set(uppers.tolist()))


def _printed_pointers(pairs: Array) -> bool:
    """Printed, an address is a wild number and then a zero, among ordinary values."""
    sizes = np.abs(pairs)
    if not (sizes > 0).any():
        return False
    wild = sizes > max(1e4, 1000 * float(np.median(sizes[sizes > 0])))
    addresses = wild[:, 0] & (sizes[:, 1] < 1e-38)
    return bool(addresses.sum() >= max(3, wild.sum()))


def _alike_halves(words: Array) -> Array:
    """Whether the lower halves have exponents like the upper ones. In float32 they are random digits."""
    lower, upper = (words >> 10 & 31).astype(np.int8), (words >> 26 & 31).astype(np.int8)
    # By chance, 9 in 32 are this near.
    alike: Array = ((np.abs(lower - upper) <= 4) & (words & 0x1FFF > 0)).sum(axis=-1) > 0.7 * SAMPLE
    return alike


def _halves(values: Array) -> bool:
    words = values.view(np.uint32)[:SAMPLE]
    # Values with few significant bits, or all much the same, have regular lower halves too.
    varied = min(len(np.unique(words & 0xFF)), len(np.unique(words >> 16 & 0xFF))) >= SAMPLE // 4
    return varied and bool(_alike_halves(words))
