"""Reads tiles of a matrix. Loading and decoding are apart, so that a kernel can load before its inputs are ready."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerdiff.engine.cuda import matrices
from layerdiff.engine.cuda.matrices import Matrix

UNIT, WOVEN = tl.constexpr(matrices.UNIT), tl.constexpr(matrices.WOVEN)
_CHUNK = 1024
_WIDENED_ROWS = 4


@triton.jit
def _load_part(
    part: tl.tensor, rows: tl.tensor, units: tl.tensor, columns: tl.constexpr, shared_by: tl.constexpr
) -> tl.tensor:
    """`[units, 1, rows]` of an array that has one item for every `shared_by` columns."""
    if part is None:
        return 0
    else:
        across = rows // WOVEN * (WOVEN * (columns // shared_by)) + rows % WOVEN
        places = part + (units // (shared_by // UNIT) * WOVEN)[:, None, None] + across[None, None, :]
        return tl.load(places, mask=(units < columns // UNIT)[:, None, None], other=0)


@triton.jit
def load_tile(matrix: Matrix, rows: tl.tensor, start: tl.tensor, chunk: tl.constexpr) -> tl.tuple:
    """What `tile_values` needs for `chunk` columns from `start`. Columns past the end are zero."""
    rows = rows.to(tl.int64)
    if matrix.factors is None:
        columns = (start + tl.arange(0, chunk))[:, None]
        return tl.load(matrix.codes + rows[None, :] * matrix.columns + columns, mask=columns < matrix.columns, other=0)
    else:
        units = start // UNIT + tl.arange(0, chunk // UNIT)
        return (
            _load_part(matrix.codes, rows, units, matrix.columns, UNIT),
            _load_part(matrix.high_bits, rows, units, matrix.columns, UNIT),
            _load_part(matrix.factors, rows, units, matrix.columns, matrix.block),
            _load_part(matrix.scales, rows, units, matrix.columns, matrix.group),
            _load_part(matrix.minimum_factors, rows, units, matrix.columns, matrix.block),
            _load_part(matrix.minimums, rows, units, matrix.columns, matrix.group),
        )


@triton.jit
def _unpacked(plane: tl.tensor) -> tl.tensor:
    bits: tl.constexpr = plane.dtype.primitive_bitwidth // UNIT
    if bits < 4:
        plane = plane.to(tl.int32)
    return (plane >> (tl.arange(0, UNIT)[None, :, None] * bits).to(plane.dtype)).to(tl.int32) & (2**bits - 1)


@triton.jit
def tile_values(matrix: Matrix, tile: tl.tuple) -> tl.tensor:
    """`[chunk, rows]`: floats as they are stored, and quantised weights as float32."""
    if matrix.factors is None:
        return tile
    else:
        codes = _unpacked(tile[0])
        if matrix.high_bits is not None:
            codes |= _unpacked(tile[1]) << 4
        # As the last bits of 2 ** 23, a code becomes a float faster than by a conversion.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + matrix.offset)
        scale = tile[2].to(tl.float32)
        if matrix.scales is not None:
            scale *= tile[3].to(tl.float32)
        values *= scale
        if matrix.minimums is not None:
            values -= tile[4].to(tl.float32) * tile[5].to(tl.float32)
        return tl.reshape(values, (values.shape[0] * UNIT, values.shape[2]))


@triton.jit
def _chunk_of_rows(matrix: Matrix, rows: tl.tensor, chunk: tl.constexpr) -> tl.tensor:
    return tile_values(matrix, load_tile(matrix, rows, tl.program_id(1) * chunk, chunk)).to(tl.float32)


@triton.jit
def _store_chunk(target: tl.tensor, values: tl.tensor, rows: tl.tensor, count: tl.tensor, width: tl.constexpr) -> None:
    columns = (tl.program_id(1) * values.shape[0] + tl.arange(0, values.shape[0]))[:, None]
    inside = (rows < count)[None, :] & (columns < width)
    tl.store(target + rows.to(tl.int64)[None, :] * width + columns, values, mask=inside)


@triton.jit(do_not_specialize=["first", "count"])
def _widen(
    matrix: Matrix, target: tl.tensor, first: tl.tensor, count: tl.tensor, height: tl.constexpr, chunk: tl.constexpr
) -> None:
    rows = tl.program_id(0) * height + tl.arange(0, height)
    values = _chunk_of_rows(matrix, first + tl.minimum(rows, count - 1), chunk)
    _store_chunk(target, values, rows, count, matrix.columns)


def widen(matrix: Matrix, start: int, stop: int) -> Tensor:
    """A range of rows as float32. The result may share the matrix's memory."""
    if matrix.factors is None:
        return matrix.codes[start:stop].float()
    target = torch.empty((stop - start, matrix.columns.value), device=matrix.codes.device)
    grid = triton.cdiv(len(target), _WIDENED_ROWS), triton.cdiv(target.shape[1], _CHUNK)
    _widen[grid](matrix, target, start, len(target), _WIDENED_ROWS, _CHUNK)
    return target


@triton.jit
def _look_up(
    tables: tl.tuple,
    learnt: tl.constexpr,
    tokens: tl.tensor,
    start: tl.tensor,
    target: tl.tensor,
    scale: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    row = tl.program_id(0) + tl.arange(0, 1)
    values = _chunk_of_rows(tables[0], tl.load(tokens + row), chunk) * scale
    if learnt:
        values += _chunk_of_rows(tables[1], tl.load(start) + row, chunk)
    _store_chunk(target, values, row, tl.num_programs(0), tables[0].columns)


def look_up(tables: tuple[Matrix, ...], scale: float, tokens: Tensor, start: Tensor) -> Tensor:
    """The tokens' rows of the first table times `scale`, plus any second one's rows from position `start`."""
    target = torch.empty((len(tokens), tables[0].columns.value), device=tokens.device)
    # Never overlapped, so that every later kernel may read the position at once.
    grid = len(tokens), triton.cdiv(target.shape[1], _CHUNK)
    _look_up[grid](tables, len(tables) > 1, tokens, start, target, scale, _CHUNK)
    return target
