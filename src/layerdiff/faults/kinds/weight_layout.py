"""Weights whose values are read in the wrong order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from layerdiff.faults.definition import Edit, Site, Variant, fault
from layerdiff.faults.edits import chain, reweigh, view
from layerdiff.faults.in_experts import each_expert
from layerdiff.faults.solvers import match_columns
from layerdiff.graph.experts import Expert, Experts
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.operations import Embed, Linear
from layerdiff.graph.rope import halves_to_adjacent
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
        size, matrix = min(weight.shape), np.zeros(weight.shape, np.float32, like=flat)
        part = flat[: size * size].reshape(size, size)
        matrix[:size, :size] = part.T if other_way != weight.transposed else part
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


def _rows_from(graph: Graph, roles: tuple[str, ...], order: Array, with_bias: bool) -> Edit:
    """The node's rows are those at `order` among the rows of all `roles`, stacked."""

    def edit(node: Node) -> Node | None:
        parts = [graph.sibling(node, role) for role in roles] if roles else [node]
        projections = [part for part in parts if part and isinstance(part.operation.core, Linear)]
        if len(order) != node.width or projections != parts or order.max() >= sum(each.width for each in projections):
            return None

        def stacked(field: str, right: Weight) -> Weight:
            # Some models give Q and V a bias, and K none.
            weights = [
                part.operation.core.weights().get(field) or right.viewed(partial(np.zeros_like, shape=part.width))
                for part in projections
            ]
            return replace(
                right, reader=lambda store: np.concatenate([each.read(store) for each in weights])[order], order=None
            )

        fields = ("weight", "bias") if with_bias else ("weight",)
        return chain(*(reweigh(field, partial(stacked, field)) for field in fields))(node)

    return edit


def _fused_roles(site: Site[Linear]) -> tuple[str, ...]:
    """The projections of this layer that read the same input."""
    graph, node = site.graph, site.node
    return (
        tuple(
            each.role
            for each in graph
            if each.layer == node.layer
            and each.inputs[:1] == node.inputs[:1]
            and isinstance(each.operation.core, Linear)
        )
        if node.layer is not None
        else ()
    )


@fault(
    "weight_layout.permuted_by_head",
    Linear,
    does="The weight's rows are reordered within each head, as for the other RoPE pairing",
    needs="Q and K in the same layout, and V as it is stored",
    fix="permute both Q and K or neither, with the right number of heads, and never V",
)
def _permuted_by_head(site: Site[Linear]) -> Iterator[Variant]:
    def permuted(inverse: bool, heads: int | None, with_bias: bool) -> Edit:
        def edit(node: Node) -> Node | None:
            if not node.heads or node.width % (2 * (heads or node.heads)):
                return None
            order = halves_to_adjacent(node.width, node.width // (heads or node.heads))
            return _rows_from(site.graph, (), np.argsort(order) if inverse else order, with_bias)(node)

        return edit

    query = site.graph.sibling(site.node, "q")
    if site.node.heads and query:
        for inverse, name in enumerate(("halves to neighbours", "neighbours to halves")):
            yield Variant(permuted(bool(inverse), None, True), name, {"direction": name})
            if site.operation.bias:
                yield Variant(
                    permuted(bool(inverse), None, False),
                    f"{name}, but not the bias",
                    {"direction": name, "bias": False},
                    True,
                )
            if query.heads != site.node.heads:
                yield Variant(
                    permuted(bool(inverse), query.heads, True),
                    f"{name}, with the query's head count",
                    {"direction": name, "heads": query.heads},
                    True,
                )


def _interleaved(expert: Expert) -> Expert | None:
    if not isinstance(expert.gate, Linear) or not isinstance(expert.up, Linear):
        return None
    weights = expert.gate.weight, expert.up.weight

    def read(first: int, store: Store) -> Array:
        return np.concatenate([each.read(store) for each in weights])[first::2]

    gate, up = (Linear(replace(each, reader=partial(read, first))) for first, each in enumerate(weights))
    return replace(expert, gate=gate, up=up)


@fault(
    "weight_layout.fused_split",
    (Linear, Experts),
    does="A fused weight is split the wrong way",
    needs="all rows of Q, then of K, then of V; all rows of the gate, then of the up projection",
    fix="split the fused tensor in the order that the checkpoint uses",
)
def _fused_split(site: Site[Any]) -> Iterator[Variant]:
    if isinstance(site.operation, Experts):
        yield Variant(each_expert(_interleaved), "each expert's gate and up rows are taken to alternate")
        return
    roles = _fused_roles(site)
    parts = [part for role in roles if (part := site.graph.sibling(site.node, role))]
    if len(parts) < 2:
        return
    bounds = np.cumsum([0, *(part.width for part in parts)])
    own = slice(*bounds[roles.index(site.node.role) :][:2])
    if len({part.operation.core.weights()["weight"].name for part in parts}) == 1:
        for places in list(permutations(range(len(parts))))[1:]:
            # The engine expects the parts in this order, and so finds each at another offset.
            order = np.argsort(np.concatenate([np.arange(*bounds[index : index + 2]) for index in places]))
            taken = ", ".join(roles[index] for index in places)
            if (order[own] != np.arange(bounds[-1])[own]).any():
                edit = _rows_from(site.graph, roles, order[own], True)
                yield Variant(edit, f"taken to be {taken}", {"order": taken}, rare=places[0] > 0 and len(parts) > 2)
    for groups in {2, 4, min(part.heads or part.width for part in parts)}:
        if all(part.width % groups == 0 for part in parts):
            interleaved = np.hstack(
                [np.arange(*bounds[index : index + 2]).reshape(groups, -1) for index in range(len(parts))]
            ).ravel()
            for name, order in {"read as": np.argsort(interleaved), "stored as": interleaved}.items():
                for with_bias in {True, not site.operation.bias}:
                    yield Variant(
                        _rows_from(site.graph, roles, order[own], with_bias),
                        f"{name} {groups} interleaved groups",
                        {"groups": groups, "form": name, "bias": with_bias},
                        rare=not with_bias or groups == 4,
                    )


@fault(
    "weight_layout.rows",
    Linear,
    does="The weight's rows are in another order",
    needs=_NEEDS,
    fix="check how the loader reshapes, shards and joins this weight",
)
def _rows(site: Site[Linear]) -> Iterator[Variant]:
    evidence, roles = site.own, _fused_roles(site)
    if evidence is None or site.node.role == "logits":
        return
    inputs = evidence.value(site.node.inputs[0])[evidence.rows]
    parts = [(site.graph.sibling(site.node, role) or site.node).operation.core.weights() for role in roles]
    products = np.hstack([inputs @ part["weight"].read(site.store).T for part in parts])
    own_bias = site.operation.bias.read(site.store) if site.operation.bias else 0
    pools = {False: (replace(evidence, observed=evidence.observed - own_bias), products)}
    if all("bias" in part for part in parts):
        pools[True] = (evidence, products + np.concatenate([part["bias"].read(site.store) for part in parts]))
    for with_bias, (seen, pool) in pools.items():
        if (order := match_columns(seen, pool)) is not None:
            detail = f"rows {', '.join(map(str, order[:4]))}, … of {' + '.join(roles)}"
            yield Variant(_rows_from(site.graph, roles, order, with_bias), detail, {"bias": with_bias}, solved=True)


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
