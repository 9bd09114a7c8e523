"""The product of one panel of a matrix with rows of inputs. Each lane sums for one row of the matrix.

A row's result does not depend on the rows beside it, so a prompt gives the same bits however it is divided.
"""

from functools import cache
from typing import Any

from layerdiff.engine.cpu.dots import SIGNED_CODES, add_dots
from layerdiff.engine.cpu.layouts import BLOCK_LAYOUTS, FLOAT_BYTES, GROUP, QUADS, BlockLayout
from layerdiff.engine.cpu.native import kernel
from layerdiff.engine.cpu.target import HAS_HALF, LINE, PANEL, WIDE
from layerdiff.engine.cpu.vectors import F16, F32, I8, I16, I32, Code, Pointer, Value, Variable, emitted

QUANTISED_BYTES = GROUP + 16
"""A group of quantised inputs: the codes, their step, and the sums of all the values and of each half."""
_STEP, _SUM, _HALF_SUMS = GROUP, GROUP + 4, GROUP + 8

# The numbers of rows that are worked on at once, as many as the registers allow.
FLOAT_TILES = (8, 4, 3, 2, 1) if WIDE else (4, 3, 2, 1)
_BLOCK_TILES = (4, 1)
# A hint every few lines keeps the hardware's own prefetcher going across pages. A hint for each line gets in its way.
_AHEAD, _HINT_EVERY = 4096, 4 * LINE


@emitted
def quantise(code: Code, source: Value, target: Value, columns: Value) -> None:
    """Round a row of floats to 8 bits, with one step for each group."""
    with code.loop(columns / GROUP) as group:
        values, place = (source.pointer() + group * (GROUP * 4)).load(F32, GROUP), target.pointer()
        place += group * QUANTISED_BYTES
        # As integers, sizes keep their order and NaN is the largest, so that it reaches the result.
        largest = (values.convert("bitcast", I32) & 0x7FFFFFFF).fold(Value.at_least).convert("bitcast", F32)
        step = largest.at_least(1e-30) / 127
        # Adding 1.5 * 2^23 rounds to an integer and leaves that in the lowest bits.
        codes = values.times_plus(step.like(1) / step, 1.5 * 2**23).convert("bitcast", I32) - 0x4B400000
        place.store(codes.convert("trunc", I8))
        low, high = (codes.pick(range(start, start + GROUP // 2)).fold(Value.__add__) for start in (0, GROUP // 2))
        (place + _STEP).store(step)
        for offset, total in ((_SUM, low + high), (_HALF_SUMS, low), (_HALF_SUMS + 4, high)):
            (place + offset).store(total.convert("sitofp", F32) * step)


def _load_floats(place: Pointer, type_name: str) -> Value:
    if type_name == "float32":
        return place.load(F32, PANEL)
    if type_name == "float16" and HAS_HALF:
        return place.load(F16, PANEL).convert("fpext", F32)
    bits = place.load(I16, PANEL).convert("zext", I32)
    if type_name == "bfloat16":
        return (bits << 16).convert("bitcast", F32)
    size = (bits & 0x7FFF) << 13
    finite = (size.convert("bitcast", F32) * 2.0**112).convert("bitcast", I32)
    return ((size < 0x7C00 << 13).choose(finite, size | 0x7F800000) | (bits >> 15) << 31).convert("bitcast", F32)


def _prefetch(place: Pointer, size: int) -> None:
    for offset in range(0, size, _HINT_EVERY):
        (place + (_AHEAD + offset)).prefetch()


def _float_tile(code: Code, type_name: str, panel: Pointer, columns: Value, rows: list[Pointer]) -> list[Value]:
    totals = [Variable(code.constant(F32, 0, PANEL)) for _ in rows]
    size = PANEL * FLOAT_BYTES[type_name]
    with code.loop(columns) as column:
        _prefetch(panel + (column * size & -_HINT_EVERY), size)
        weights = _load_floats(panel + column * size, type_name)
        for row, total in zip(rows, totals, strict=True):
            total.value = weights.times_plus((row + column * 4).load(F32), total.value)
    return [total.value for total in totals]


def _load_codes(layout: BlockLayout, planes: Pointer, quad: int) -> Value:
    """The codes of four columns, one in each byte of a lane."""
    parts, position = [], sum(layout.planes)
    for bits in layout.planes:
        position -= bits
        words, shift = (planes + quad % bits * 4 * PANEL).load(I32, PANEL), quad // bits * bits - position
        moved = words >> shift if shift >= 0 else words << -shift
        parts.append((moved.view(I8) & (((1 << bits) - 1) << position)).view(I32))
        planes += bits * 4 * PANEL
    return parts[0] | parts[-1]


def _block_tile(code: Code, type_name: str, panel: Pointer, columns: Value, rows: list[Pointer]) -> list[Value]:
    layout = BLOCK_LAYOUTS[type_name]
    totals = [Variable(code.constant(F32, 0, PANEL)) for _ in rows]
    with code.loop(columns / (layout.groups * GROUP)) as block:
        header = panel + block * layout.block_bytes
        factors = [_load_floats(header + index * 2 * PANEL, "float16") for index in range(1 + layout.minimum)]
        with code.loop(layout.groups) as group:
            place = header + layout.header_bytes + group * layout.group_bytes
            _prefetch(place, layout.group_bytes)
            inputs = [row + (block * layout.groups + group) * QUANTISED_BYTES for row in rows]
            _add_group(layout, code, place, factors, inputs, totals)
    return [total.value for total in totals]


def _add_group(
    layout: BlockLayout, code: Code, place: Pointer, factors: list[Value], inputs: list[Pointer], totals: list[Variable]
) -> None:
    def small(index: int) -> Value:
        return (place + index * PANEL).load(I8, PANEL).convert("sitofp", F32)

    bits, parts = sum(layout.planes), max(layout.scales, 1)
    recentre = bits == 8 and SIGNED_CODES
    planes = place + (layout.scales + layout.minimum) * PANEL
    for part in range(parts):
        dots = [code.constant(I32, 0, PANEL)] * len(inputs)
        for quad in range(part * QUADS // parts, (part + 1) * QUADS // parts):
            codes = _load_codes(layout, planes, quad)
            codes = (codes.view(I8) ^ 128).view(I32) if recentre else codes
            for index, row in enumerate(inputs):
                dots[index] = add_dots(dots[index], codes, (row + quad * 4).load(I32), bits)
        scale = factors[0] * small(part) if layout.scales else factors[0]
        for row, dot, total in zip(inputs, dots, totals, strict=True):
            input_sum = (row + (_SUM if parts == 1 else _HALF_SUMS + 4 * part)).load(F32)
            shift = input_sum * -layout.offset if layout.offset and not recentre else -0.0
            product = dot.convert("sitofp", F32).times_plus((row + _STEP).load(F32), shift)
            total.value = product.times_plus(scale, total.value)
            if layout.minimum:
                total.value = (factors[1] * small(layout.scales) * -1).times_plus(input_sum, total.value)


@emitted
def _multiply(code: Code, type_name: str, *arguments: Value) -> None:
    tile, sizes = (_float_tile, FLOAT_TILES) if type_name in FLOAT_BYTES else (_block_tile, _BLOCK_TILES)
    panel, columns, inputs, input_stride, outputs, output_stride, rows = arguments
    done = rows.like(0)
    for size in sizes:
        count = (rows - done) / size
        with code.loop(count) as index:
            members = [done + index * size + member for member in range(size)]
            sources = [inputs.pointer() + row * input_stride for row in members]
            sums = tile(code, type_name, panel.pointer(), columns, sources)
            for row, values in zip(members, sums, strict=True):
                (outputs.pointer() + row * output_stride).store(values)
        done += count * size


@cache
def product_kernel(type_name: str) -> Any:
    """For a quantised type, its inputs are what `quantise` wrote. Strides are in bytes."""

    def product(
        panel: int, columns: int, inputs: int, input_stride: int, outputs: int, output_stride: int, rows: int
    ) -> None:
        _multiply(type_name, panel, columns, inputs, input_stride, outputs, output_stride, rows)

    product.__name__ = f"product_{type_name}"
    return kernel(product)
