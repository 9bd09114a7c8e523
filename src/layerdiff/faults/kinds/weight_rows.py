"""Weights whose rows are whole, but in the wrong order or the wrong projection."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from layerdiff.faults.definition import Edit, Site, Variant, fault
from layerdiff.faults.edits import chain, reweigh
from layerdiff.faults.in_experts import each_expert
from layerdiff.faults.solvers import match_columns
from layerdiff.graph.experts import Expert, Experts
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.operations import Linear
from layerdiff.graph.rope import halves_to_adjacent
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Store, Weight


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
    needs="the rows in the order that the file stores them",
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
