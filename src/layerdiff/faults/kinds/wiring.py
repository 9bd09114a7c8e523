"""Operations that read the wrong value."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.faults.definition import Site, Variant, fault
from layerdiff.faults.edits import around, chain, rewire
from layerdiff.faults.in_experts import each_expert
from layerdiff.faults.places import earlier_values, place_text, relative
from layerdiff.graph.attention import Cache, Scores
from layerdiff.graph.experts import Experts
from layerdiff.graph.node import Context, Node, Operation
from layerdiff.graph.operations import Activation
from layerdiff.numerics.formats import Array

_LIKELY = ("out", "attn_norm", "attn_residual", "ffn_norm", "final_norm")


@fault(
    "wiring.input",
    Operation,
    does="The operation reads another tensor than its input",
    needs="the result of the step before it",
    fix="check which buffer is passed in, and that nothing overwrote it",
)
def _input(site: Site[Operation]) -> Iterator[Variant]:
    def fitting(index: int, role: str, step: int, reader: Node) -> Node | None:
        # Where only some layers have experts, one role has inputs of other widths in other layers.
        source = relative(graph, role, step)(reader)
        fits = source and index < len(reader.inputs) and source.width == graph[reader.inputs[index]].width
        return source if fits else None

    graph, node = site.graph, site.node
    if isinstance(site.operation, Cache):
        return
    for index, name in enumerate(node.inputs[:2]):
        right = graph[name]
        for role, step in earlier_values(graph, node, right.width) if right.width else ():
            source = relative(graph, role, step)(node)
            if source is right or (step and not site.evidence and role not in ("out", "attn_residual")):
                continue
            likely = role in _LIKELY and (not step or role == "out") and (index == 0 or site.own is not None)
            detail = f"{place_text(role, step)} in place of {right.role}"
            params = {"source": place_text(role, step), "input": index}
            yield Variant(rewire(index, partial(fitting, index, role, step)), detail, params, not likely)


@fault(
    "wiring.gate_and_up",
    (Activation, Experts),
    does="The gate and up projections are combined wrongly",
    needs="activation(gate) × up",
    fix="apply the activation to the gate projection alone, then multiply",
)
def _gate_and_up(site: Site[Activation | Experts]) -> Iterator[Variant]:
    def on_product(inner: Operation, context: Context, gate: Array, up: Array, *rest: Array) -> Array:
        return inner.apply(context, gate * up, np.ones_like(up), *rest)

    def on_both(inner: Operation, context: Context, gate: Array, up: Array, *rest: Array) -> Array:
        return inner.apply(context, gate, inner.core.apply(context, up), *rest)

    def added(inner: Operation, context: Context, gate: Array, up: Array, *rest: Array) -> Array:
        total: Array = inner.apply(context, gate, np.ones_like(up), *rest) + up
        return total

    if isinstance(site.operation, Experts):
        swapped = each_expert(lambda expert: replace(expert, gate=expert.up, up=expert.gate))
        yield Variant(swapped, "each expert activates its up projection, as when the two weights change places")
    elif len(site.node.inputs) == 2:
        yield Variant(lambda node: replace(node, inputs=node.inputs[::-1]), "the up projection is activated")
        forms = {"their product is activated": on_product, "both are activated": on_both, "they are added": added}
        for form, compute in forms.items():
            yield Variant(around(compute), form, {"form": form}, rare=True)


@fault(
    "wiring.unrotated",
    Scores,
    does="Attention reads queries and keys from before RoPE",
    needs="the rotated queries and keys",
    fix="pass RoPE's output on; it does not work in place",
)
def _unrotated(site: Site[Scores]) -> Iterator[Variant]:
    graph = site.graph
    if site.own and graph.sibling(site.node, "q_rope"):
        suffix = "_norm" if graph.sibling(site.node, "q_norm") else ""
        yield Variant(chain(rewire(0, relative(graph, f"q{suffix}")), rewire(1, relative(graph, f"k{suffix}"))))
