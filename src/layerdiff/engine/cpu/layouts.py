"""How matrices lie in memory: the stored codes and scales, with the rows of each panel side by side.

A panel of floats is `[columns, PANEL]`. A quantised panel is a series of blocks, each of which holds its float16
factors `[PANEL]` and then its groups of 32 columns. A group holds any int8 scales `[PANEL]` and then its codes, in
planes of bits. A plane is words `[bits, PANEL]`, and each byte of a word belongs to one of four neighbouring columns.
The eight such quads of a group take the words of a plane in turn, from the lowest bits of each byte up.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from layerdiff.engine.cpu.target import PANEL
from layerdiff.numerics.formats import Array

GROUP = 32
QUADS = GROUP // 4
_BYTES = 0x01010101

Field = Callable[[str], Array]
"""Gives a field of the stored blocks as `[blocks, items, PANEL]`."""
Parts = tuple[list[Array], list[Array]]
"""The factors `[blocks, ..., PANEL]` and the contents `[blocks, groups, ..., PANEL]` of blocks, in order."""


@dataclass(frozen=True)
class BlockLayout:
    """A weight is `factor * scale * (code - offset) - second factor * minimum`."""

    stored: list[tuple[Any, ...]]
    """The fields of a block in the file."""
    rearrange: Callable[[Field], Parts]
    planes: tuple[int, ...]
    """The bits of a code that each plane holds, the highest first: the first quad needs all of those."""
    offset: int = 0
    groups: int = 1
    scales: int = 0
    """For each group."""
    minimum: bool = False

    @property
    def header_bytes(self) -> int:
        return (1 + self.minimum) * 2 * PANEL

    @property
    def group_bytes(self) -> int:
        return (self.scales + self.minimum + 4 * sum(self.planes)) * PANEL

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.groups * self.group_bytes


def _q8_0(field: Field) -> Parts:
    return [field("d")], [(field("qs") ^ np.uint32(0x80 * _BYTES))[:, None]]


def _q4_0(field: Field) -> Parts:
    return [field("d")], [field("qs")[:, None]]


@cache
def _fifth_bits() -> Array:
    """For the fifth bits of 16 columns, their four quads' part of a plane."""
    bits = np.arange(1 << 16, dtype=np.uint32)
    table: Array = np.bitwise_or.reduce([(bits >> at & 1) << (at % 4 * 8 + at // 4) for at in range(16)])
    return table


def _q5_0(field: Field) -> Parts:
    high = field("qh")
    fifth = _fifth_bits().take(high[:, 0]) | _fifth_bits().take(high[:, 1]) << 4
    return [field("d")], [fifth[:, None], field("qs")[:, None]]


def _plane(quads: Array, bits: int) -> Array:
    """A plane `[blocks, 8 groups, bits, PANEL]` of the lowest bits of each byte of `quads`."""
    layers = (quads & np.uint32(((1 << bits) - 1) * _BYTES)).reshape(len(quads), 8, QUADS // bits, bits, PANEL)
    layers <<= np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    plane: Array = np.bitwise_or.reduce(layers, axis=2)
    return plane


def _unpacked(words: Array, runs: int, bits: int) -> Array:
    """K types fill the lowest bits of a run of bytes first, and then go over the run again."""
    shifted: Array = words.reshape(len(words), runs, 1, -1) >> np.arange(0, 8, bits, dtype=np.uint32)[:, None]
    return shifted


def _q4_k(field: Field) -> Parts:
    first, second, third = np.split(field("scales"), 3, axis=1)
    scales = np.concatenate([first & 63, third & 15 | first >> 6 << 4], axis=1)
    minimums = np.concatenate([second & 63, third >> 4 | second >> 6 << 4], axis=1)
    return [field("d")], [scales, minimums, _plane(_unpacked(field("qs"), 4, 4), 4)]


def _q5_k(field: Field) -> Parts:
    factors, (*scales, low) = _q4_k(field)
    return factors, [*scales, _plane(_unpacked(field("qh"), 1, 1), 1), low]


def _q6_k(field: Field) -> Parts:
    planes = [_plane(_unpacked(field("qh"), 2, 2), 2), _plane(_unpacked(field("ql"), 2, 4), 4)]
    return [field("d")], [field("scales").reshape(-1, 8, 2, PANEL), *planes]


_FACTOR = ("d", "<u2", (1,))
_K_HEADER = [("d", "<u2", (2,)), ("scales", "u1", (12,))]
BLOCK_LAYOUTS = {
    "Q8_0": BlockLayout([_FACTOR, ("qs", "<u4", (8,))], _q8_0, (8,), 128),
    "Q4_0": BlockLayout([_FACTOR, ("qs", "<u4", (4,))], _q4_0, (4,), 8),
    "Q5_0": BlockLayout([_FACTOR, ("qh", "<u2", (2,)), ("qs", "<u4", (4,))], _q5_0, (1, 4), 16),
    "Q4_K": BlockLayout([*_K_HEADER, ("qs", "<u4", (32,))], _q4_k, (4,), groups=8, scales=1, minimum=True),
    "Q5_K": BlockLayout(
        [*_K_HEADER, ("qh", "<u4", (8,)), ("qs", "<u4", (32,))], _q5_k, (1, 4), groups=8, scales=1, minimum=True
    ),
    "Q6_K": BlockLayout(
        [("ql", "<u4", (32,)), ("qh", "<u4", (16,)), ("scales", "u1", (16,)), _FACTOR], _q6_k, (2, 4), 32, 8, 2
    ),
}
FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
WEIGHT_TYPES = (*FLOAT_BYTES, *BLOCK_LAYOUTS)


def panel_bytes(type_name: str, columns: int) -> int:
    if type_name in FLOAT_BYTES:
        return columns * PANEL * FLOAT_BYTES[type_name]
    layout = BLOCK_LAYOUTS[type_name]
    return columns // (layout.groups * GROUP) * layout.block_bytes


def pack(type_name: str, rows: Array, panels: Array) -> None:
    """Rearrange the stored bytes `[rows, bytes]` into `[panels, panel bytes]`, a few panels at a time."""
    step = max((1 << 18) // panels.shape[1], 1)
    for start in range(0, len(panels), step):
        part = rows[start * PANEL : (start + step) * PANEL]
        if len(part) % PANEL:
            part = np.pad(part, ((0, -len(part) % PANEL), (0, 0)))
        _pack(type_name, part.reshape(-1, PANEL, part.shape[1]), panels[start : start + step])


def _pack(type_name: str, rows: Array, panels: Array) -> None:
    if type_name in FLOAT_BYTES:
        element = f"u{FLOAT_BYTES[type_name]}"
        panels.view(element).reshape(len(panels), -1, PANEL)[:] = rows.view(element).swapaxes(1, 2)
        return
    layout = BLOCK_LAYOUTS[type_name]
    stored, blocks = rows.view(np.dtype(layout.stored)), panels.reshape(-1, layout.block_bytes)

    def field(name: str) -> Array:
        return np.ascontiguousarray(np.moveaxis(stored[name], 1, -1)).reshape(len(blocks), -1, PANEL)

    def as_bytes(parts: list[Array], *leading: int) -> list[Array]:
        return [np.ascontiguousarray(part).view(np.uint8).reshape(*leading, -1) for part in parts]

    factors, contents = layout.rearrange(field)
    groups = blocks[:, layout.header_bytes :].reshape(len(blocks), layout.groups, -1)
    np.concatenate(as_bytes(factors, len(blocks)), axis=1, out=blocks[:, : layout.header_bytes])
    np.concatenate(as_bytes(contents, len(blocks), layout.groups), axis=2, out=groups)
