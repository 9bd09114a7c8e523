"""How products are divided into programs. `height` counts outputs, and `chunk` the columns of one load.

The rules follow a sweep of each kernel, timed inside whole calls on an H100.
"""

from collections.abc import Sequence

import torch
import triton

from layerdiff.engine.cuda.matrices import WOVEN, Matrix

_FEWEST_ROW_PROGRAMS = 384  # three for each multiprocessor
_FEWEST_LARGE_TILES = 112
_MOST_LOADS = 16  # that a thread holds in registers


def row_tiling(matrices: Sequence[Matrix], gated: bool) -> dict[str, int]:
    """For one token."""
    columns, outputs = matrices[0].columns.value, sum(matrix.outputs.value for matrix in matrices)
    quantised = any(matrix.factors is not None for matrix in matrices)
    warps = 4 if columns <= 2048 else 16 if quantised and columns > 8192 else 8
    chunk = min(256 * warps, triton.next_power_of_2(columns))
    loads = triton.cdiv(columns, chunk) * (1 + gated)
    height, lowest = _MOST_LOADS, WOVEN if quantised else 1
    while height > lowest and (height * loads > _MOST_LOADS or outputs < height * _FEWEST_ROW_PROGRAMS):
        height //= 2
    if quantised and gated and columns <= 1024:
        chunk = min(chunk, 256)  # fewer sums cross between threads, and decoding leaves no time for those
    return {"height": height, "chunk": chunk, "num_warps": warps}


def rows_tiling(matrices: Sequence[Matrix], gated: bool, count: int, operand_type: torch.dtype) -> dict[str, int]:
    """For `count` tokens."""
    if operand_type == torch.float32:  # the tensor cores would round it
        return {"tokens": 32, "height": 64, "chunk": 32, "num_warps": 4}
    outputs = sum(matrix.outputs.value for matrix in matrices) * (1 + gated)
    if count > 64 and count * outputs >= 128 * 128 * _FEWEST_LARGE_TILES:
        return {"tokens": 128, "height": 128 // (1 + gated), "chunk": 64, "num_warps": 8}
    return {"tokens": 64, "height": 64, "chunk": 128 // (1 + gated), "num_warps": 4, "num_stages": 4}
