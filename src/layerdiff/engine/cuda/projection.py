"""Products with weights, fused with the norm before them and the bias, activation and residual add after them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerdiff.engine.cuda.functions import Scaling, activated, capped, load_vector, normalise
from layerdiff.engine.cuda.launching import await_inputs, let_next_start, overlapped
from layerdiff.engine.cuda.matrices import Matrix
from layerdiff.engine.cuda.tiles import load_tile, tile_values
from layerdiff.engine.cuda.tilings import row_tiling, rows_tiling


class Product(NamedTuple):
    matrix: Matrix
    bias: Tensor | None
    cap: Any


@triton.jit
def _load_rows(product: Product, outputs: tl.tensor, chunk: tl.constexpr) -> tl.tuple:
    """The tiles of whole rows, and their bias."""
    tiles = ()  # type: tl.tuple
    for start in tl.static_range(0, product.matrix.columns, chunk):
        tiles += (load_tile(product.matrix, outputs, start, chunk),)
    return tiles, load_vector(product.bias, outputs, product.matrix.outputs)


@triton.jit
def _load_chunks(vector: tl.tensor, size: tl.constexpr, chunk: tl.constexpr) -> tl.tuple:
    chunks = ()  # type: tl.tuple
    for start in tl.static_range(0, size, chunk):
        chunks += (load_vector(vector, start + tl.arange(0, chunk), size),)
    return chunks


@triton.jit
def _normalised(
    chunks: tl.tuple, norm: Scaling, weights: tl.tuple, biases: tl.tuple, size: tl.constexpr, chunk: tl.constexpr
) -> tl.tuple:
    mean, sums = 0.0, tl.zeros((chunk,), tl.float32)
    if norm.centred:
        for index in tl.static_range(len(chunks)):
            sums += chunks[index]
        mean, sums = tl.sum(sums) / size, tl.zeros_like(sums)
    for index in tl.static_range(len(chunks)):
        centred = tl.where(index * chunk + tl.arange(0, chunk) < size, chunks[index] - mean, 0.0)
        sums += centred * centred
    factor = tl.rsqrt(tl.sum(sums) / size + norm.epsilon)
    result = ()  # type: tl.tuple
    for index in tl.static_range(len(chunks)):
        result += ((chunks[index] - mean) * factor * weights[index] + biases[index],)
    return result


@triton.jit
def _times(product: Product, loaded: tl.tuple, chunks: tl.tuple) -> tl.tensor:
    terms = tile_values(product.matrix, loaded[0][0]).to(tl.float32) * chunks[0][:, None]
    for index in tl.static_range(1, len(chunks)):
        terms += tile_values(product.matrix, loaded[0][index]).to(tl.float32) * chunks[index][:, None]
    return capped(tl.sum(terms, axis=0) + loaded[1], product.cap)


@triton.jit
def _project_row(
    source: tl.tensor,
    norm: Scaling,
    products: tl.tuple,
    gated: tl.constexpr,
    stream: tl.tensor,
    targets: tl.tuple,
    activation: tl.constexpr,
    height: tl.constexpr,
    chunk: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One token. A program holds all of its weights in registers by the time that its input is ready."""
    let_next_start(overlap)
    size: tl.constexpr = products[0].matrix.columns
    first = tl.program_id(0) * height
    for index in tl.static_range(len(targets)):
        if first >= 0 and first < products[index].matrix.outputs:
            outputs = first + tl.arange(0, height)
            loaded = _load_rows(products[index], outputs, chunk)
            if gated:
                loaded_gated = _load_rows(products[1], outputs, chunk)
            if norm.weight is not None:
                weights, biases = _load_chunks(norm.weight, size, chunk), _load_chunks(norm.bias, size, chunk)
            await_inputs(overlap)
            chunks = _load_chunks(source, size, chunk)
            residual = load_vector(stream, outputs, products[index].matrix.outputs)
            if norm.weight is not None:
                chunks = _normalised(chunks, norm, weights, biases, size, chunk)
            result = _times(products[index], loaded, chunks)
            if activation is not None:
                result = activated(result, activation)
            if gated:
                result *= _times(products[1], loaded_gated, chunks)
            tl.store(targets[index] + outputs, result + residual, mask=outputs < products[index].matrix.outputs)
        first -= (products[index].matrix.outputs + height - 1) // height * height


@triton.jit
def _accumulate(sums: tl.tensor, inputs: tl.tensor, matrix: Matrix, outputs: tl.tensor, start: tl.tensor) -> tl.tensor:
    weights = tile_values(matrix, load_tile(matrix, outputs, start, inputs.shape[1])).to(inputs.dtype)
    return tl.dot(inputs, weights, sums, input_precision="ieee")


@triton.jit
def _finished(sums: tl.tensor, product: Product, outputs: tl.tensor) -> tl.tensor:
    return capped(sums + load_vector(product.bias, outputs[None, :], product.matrix.outputs), product.cap)


@triton.jit(do_not_specialize=["count"])
def _project_rows(
    source: tl.tensor,
    count: tl.tensor,
    products: tl.tuple,
    gated: tl.constexpr,
    stream: tl.tensor,
    targets: tl.tuple,
    activation: tl.constexpr,
    tokens: tl.constexpr,
    height: tl.constexpr,
    chunk: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """`count` tokens, on the tensor cores."""
    await_inputs(overlap)
    let_next_start(overlap)
    size: tl.constexpr = products[0].matrix.columns
    rows = (tl.program_id(0) * tokens + tl.arange(0, tokens)).to(tl.int64)[:, None]
    first = tl.program_id(1) * height
    for index in tl.static_range(len(targets)):
        if first >= 0 and first < products[index].matrix.outputs:
            outputs = first + tl.arange(0, height)
            sums, gated_sums = tl.zeros((tokens, height), tl.float32), tl.zeros((tokens, height), tl.float32)
            for start in range(0, size, chunk):
                columns = (start + tl.arange(0, chunk))[None, :]
                inputs = tl.load(source + rows * size + columns, mask=(rows < count) & (columns < size), other=0)
                sums = _accumulate(sums, inputs, products[index].matrix, outputs, start)
                if gated:
                    gated_sums = _accumulate(gated_sums, inputs, products[1].matrix, outputs, start)
            result = _finished(sums, products[index], outputs)
            if activation is not None:
                result = activated(result, activation)
            if gated:
                result *= _finished(gated_sums, products[1], outputs)
            places = rows * products[index].matrix.outputs + outputs[None, :]
            inside = (rows < count) & (outputs[None, :] < products[index].matrix.outputs)
            if stream is not None:
                result += tl.load(stream + places, mask=inside)
            tl.store(targets[index] + places, result, mask=inside)
        first -= (products[index].matrix.outputs + height - 1) // height * height


@dataclass(frozen=True)
class Projection:
    """A `Project` step on the card."""

    norm: Scaling
    products: tuple[Product, ...]
    activation: str | None
    operand_type: torch.dtype
    result_type: torch.dtype

    def __call__(self, source: Tensor, stream: Tensor | None = None) -> Sequence[Tensor]:
        count, gated = len(source), bool(self.activation and self.products[1:])
        matrices = [product.matrix for product in self.products[: 1 if gated else None]]
        targets = tuple(source.new_empty((count, each.outputs.value), dtype=self.result_type) for each in matrices)
        shared = self.products, gated, stream, targets, self.activation
        tiling = row_tiling(matrices, gated) if count == 1 else rows_tiling(matrices, gated, count, self.operand_type)
        programs = sum(triton.cdiv(target.shape[1], tiling["height"]) for target in targets)
        launch = tiling | overlapped(source.device)
        if count == 1:
            _project_row[(programs,)](source, self.norm, *shared, **launch)
        else:
            source = normalise(source, self.norm, None, self.operand_type) if self.norm.weight is not None else source
            grid = triton.cdiv(count, tiling["tokens"]), programs
            _project_rows[grid](source.to(self.operand_type), count, *shared, **launch)
        return targets
