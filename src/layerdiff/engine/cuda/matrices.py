"""How matrices lie on the card. Quantised ones keep their codes and scales, sorted into one array of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerdiff.engine.cuda.launching import constant

UNIT = 8
"""The columns whose codes share an integer, which is as many bytes long as a code has bits."""
WOVEN = 4
"""The arrays of a quantised matrix are `[outputs / WOVEN, items, WOVEN]`: a thread loads that many rows at once."""
ROW_MULTIPLE = 128
"""Rows are padded to this, so that no tile reads past the end."""
READERS = 8
"""The threads that bring matrices from their file to the card."""
FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BYTES_AT_ONCE = 1 << 25


class Matrix(NamedTuple):
    """Floats, or weights `factor * scale * (code - offset) - minimum factor * minimum`.

    The numbers are constants of the kernels.
    """

    outputs: Any
    columns: Any
    codes: Tensor
    """The floats themselves, or the low bits of the codes."""
    high_bits: Tensor | None = None
    factors: Tensor | None = None
    scales: Tensor | None = None
    minimum_factors: Tensor | None = None
    minimums: Tensor | None = None
    offset: Any = None
    block: Any = None
    """The columns that share a factor."""
    group: Any = None
    """The columns that share a scale."""


Parts = dict[str, Tensor]


def _fields(stored: Tensor, run: int, bits: int) -> Tensor:
    """A byte `[blocks, fields]` for each field. GGUF fills the lowest bits of a run of bytes first, and so on up."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=stored.device)[:, None]
    return (stored.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _plane(fields: Tensor, bits: int) -> Tensor:
    """An integer for each `UNIT` fields, the first in its lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    packed = (fields.unflatten(1, (-1, len(shifts))) << shifts).sum(dim=2, dtype=torch.uint8)
    return packed.view(_INTEGERS[bits])


def _half(stored: Tensor, start: int) -> Tensor:
    return stored.view(torch.float16)[:, start // 2]


def _q8_0(stored: Tensor) -> Parts:
    return {"factors": _half(stored, 0), "codes": _plane(stored[:, 2:] ^ 0x80, 8)}


def _q4_0(stored: Tensor) -> Parts:
    return {"factors": _half(stored, 0), "codes": _plane(_fields(stored[:, -16:], 16, 4), 4)}


def _q5_0(stored: Tensor) -> Parts:
    return _q4_0(stored) | {"high_bits": stored[:, 2:6].view(torch.int8)}


def _q4_k(stored: Tensor) -> Parts:
    first, second, third = stored[:, 4:16].chunk(3, dim=1)
    return {
        "factors": _half(stored, 0),
        "minimum_factors": _half(stored, 2),
        "scales": torch.cat([first & 63, third & 15 | first >> 6 << 4], dim=1),
        "minimums": torch.cat([second & 63, third >> 4 | second >> 6 << 4], dim=1),
        "codes": _plane(_fields(stored[:, -128:], 32, 4), 4),
    }


def _q5_k(stored: Tensor) -> Parts:
    return _q4_k(stored) | {"high_bits": _plane(_fields(stored[:, 16:48], 32, 1), 1)}


def _q6_k(stored: Tensor) -> Parts:
    return {
        "factors": _half(stored, 208),
        "scales": stored[:, 192:208].view(torch.int8),
        "codes": _plane(_fields(stored[:, :128], 64, 4), 4),
        "high_bits": _plane(_fields(stored[:, 128:192], 32, 2), 2),
    }


class _BlockType(NamedTuple):
    split: Callable[[Tensor], Parts]
    """Takes the bytes `[blocks, size]`."""
    size: int
    offset: int
    block: int
    group: int


_BLOCK_TYPES = {
    "Q8_0": _BlockType(_q8_0, 34, 128, 32, 32),
    "Q4_0": _BlockType(_q4_0, 18, 8, 32, 32),
    "Q5_0": _BlockType(_q5_0, 22, 16, 32, 32),
    "Q4_K": _BlockType(_q4_k, 144, 0, 256, 32),
    "Q5_K": _BlockType(_q5_k, 176, 0, 256, 32),
    "Q6_K": _BlockType(_q6_k, 210, 32, 256, 16),
}
WEIGHT_TYPES = (*FLOATS, *_BLOCK_TYPES)


def pack(type_name: str, stored: Tensor) -> Matrix:
    """The matrix whose rows are these bytes `[outputs, bytes per row]`, on their device."""
    outputs = len(stored)
    if outputs % ROW_MULTIPLE:
        stored = torch.nn.functional.pad(stored, (0, 0, 0, -outputs % ROW_MULTIPLE))
    if type_name in FLOATS:
        values = stored.view(FLOATS[type_name])
        return Matrix(constant(outputs), constant(values.shape[1]), values)
    kind = _BLOCK_TYPES[type_name]
    pieces = [kind.split(rows.reshape(-1, kind.size)) for rows in stored.split(_BYTES_AT_ONCE // stored.shape[1])]
    joined = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    parts = {name: part.view(len(stored) // WOVEN, WOVEN, -1).mT.contiguous() for name, part in joined.items()}
    numbers = {name: constant(getattr(kind, name)) for name in ("offset", "block", "group")}
    return Matrix(constant(outputs), constant(parts["codes"].shape[1] * UNIT), **parts, **numbers)
