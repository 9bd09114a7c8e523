"""Weights whose values are read in the wrong order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.faults.definition import Edit, Site, Variant, fault
from layerdiff.faults.edits import reweigh, view
from layerdiff.graph.operations import Embed, Linear
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Store, Weight

_NEEDS = "the weight in the order that the file stores it"


def _reread(arrange: Callable[[Array, Weight, int], Array], field: str = "weight") -> Edit:
    """Use `arrange(values in the file's order, weight, outputs of the whole stored tensor)` as the matrix."""

    def make(weight: Weight) -> Weight:
        def read(store: Store) -> Array:
            flat = store.read(weight.name).reshape(-1)
            return arrange(flat, weight, len(flat) // weight.shape[1])[weight.outputs]

        return replace(weight, reader=read)

    return reweigh(field, make)


@fault(
    "weight_layout.transposed",
    (Linear, Embed),
    does="The weight is read with its two axes the other way round",
    needs="[outputs, inputs] in row-major order; GPT-2's Conv1D weights in safetensors are [inputs, outputs]",
    fix="swap the matmul's transpose flag or its leading dimensions for this weight",
    in_experts=True,
)
def _transposed(site: Site[Linear | Embed]) -> Iterator[Variant]:
    def swapped(flat: Array, weight: Weight, outputs: int) -> Array:
        return flat.reshape(outputs, -1) if weight.transposed else flat.reshape(-1, outputs).T

    def copied(flat: Array, weight: Weight, outputs: int) -> Array:
        return (
            flat.reshape(-1, outputs).T.reshape(-1, outputs).T
            if weight.transposed
            else flat.reshape(outputs, -1).T.reshape(outputs, -1)
        )

    if isinstance(site.operation, Embed):
        yield Variant(_reread(swapped, "table"), rare=True)
        return
    weight = site.operation.weight
    yield Variant(_reread(swapped))
    yield Variant(_reread(copied), "a transposed copy, read with the original shape", {"form": "copy"}, rare=True)
    if weight.shape[0] == weight.shape[1] and site.store.tensors[weight.name].shape != weight.shape:
        yield Variant(view("weight", np.transpose), "this part of the fused weight", {"form": "part"})


@fault(
    "weight_layout.width",
    Linear,
    does="The feed-forward width is taken from the wrong dimension of the weight",
    needs="intermediate_size from the config",
    fix="take the width from the config, or from the weight's other axis",
)
def _width(site: Site[Linear]) -> Iterator[Variant]:
    def square(other_way: bool, flat: Array, weight: Weight, outputs: int) -> Array:
        size, first, inputs = min(weight.shape), weight.first, weight.shape[1]
        matrix = np.zeros((outputs, inputs), np.float32, like=flat)
        part = flat[first * inputs :][: size * size].reshape(size, size)
        matrix[first : first + size, :size] = part.T if other_way != weight.transposed else part
        return matrix

    if site.node.role in ("ffn_gate", "ffn_up", "ffn_out"):
        size = min(site.operation.weight.shape)
        for other_way in (False, True):
            detail = f"{size}, not {max(site.operation.weight.shape)}" + (", and read transposed" if other_way else "")
            yield Variant(_reread(partial(square, other_way)), detail, {"width": size, "transposed": other_way})


@fault(
    "weight_layout.stride",
    Linear,
    does="The weight's rows are read with the wrong stride",
    needs=_NEEDS,
    fix="use the stored row length as the leading dimension, padding included",
)
def _stride(site: Site[Linear]) -> Iterator[Variant]:
    def strided(stride: int, flat: Array, weight: Weight, outputs: int) -> Array:
        padded = np.append(flat, np.zeros(max(outputs * stride + weight.shape[1] - len(flat), 0), np.float32))
        return np.lib.stride_tricks.sliding_window_view(padded, weight.shape[1])[::stride][:outputs].copy()

    weight = site.operation.weight
    length = weight.shape[1]
    if weight.transposed or site.node.role == "logits":
        return
    strides = (
        {-(-length // multiple) * multiple for multiple in (64, 128, 256)} | {length + 1} if site.evidence else set()
    )
    if evidence := site.own:
        # The second output shows where the second row was looked for.
        rows = evidence.fitting[:16]
        windows = np.lib.stride_tricks.sliding_window_view(site.store.read(weight.name, 0, 8).reshape(-1), length)
        outputs = (
            evidence.value(site.node.inputs[0])[evidence.rows[rows]]
            @ windows[: min(len(windows), 4 * length, 1 << 13)].T
        )
        bias = site.operation.bias.read(site.store)[1] if site.operation.bias else 0
        strides = {int(np.abs(outputs + bias - evidence.observed[rows, 1:2]).sum(axis=0).argmin())}
    for stride in strides - {0, length}:
        yield Variant(
            _reread(partial(strided, stride)), f"{stride}, not {length}", {"stride": stride}, rare=not site.own
        )


@fault(
    "weight_layout.tiles",
    Linear,
    does="The weight is cut into blocks of columns that are joined the wrong way",
    needs=_NEEDS,
    fix="join tensor-parallel shards along the axis that they were cut along; undo any tiled packing",
    in_experts=True,
)
def _tiles(site: Site[Linear]) -> Iterator[Variant]:
    def joined(parts: int, as_stored: bool, matrix: Array) -> Array:
        shape = (len(matrix), parts, -1) if as_stored else (parts, len(matrix), -1)
        return matrix if matrix.shape[1] % parts else matrix.reshape(shape).swapaxes(0, 1).reshape(matrix.shape)

    def reversed_parts(parts: int, matrix: Array) -> Array:
        return (
            matrix if matrix.shape[1] % parts else matrix.reshape(len(matrix), parts, -1)[:, ::-1].reshape(matrix.shape)
        )

    for parts in (2, 4, 8) if site.node.role in ("attn_out", "ffn_out") or site.own else ():
        for as_stored, form in enumerate(("read end to end", "stored end to end")):
            edit = view("weight", partial(joined, parts, bool(as_stored)))
            yield Variant(edit, f"{parts} blocks, {form}", {"blocks": parts, "form": form}, rare=True)
        edit = view("weight", partial(reversed_parts, parts))
        yield Variant(edit, f"{parts} blocks, in reverse", {"blocks": parts, "form": "reversed"}, rare=True)
