"""A term that is multiplied by a constant."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import after, around, before, change, view
from layerdiff.graph.attention import Scores, Softmax
from layerdiff.graph.node import Context, Graph, Node, Operation
from layerdiff.graph.operations import Activation, Add, Embed, Linear, Norm
from layerdiff.graph.rope import Rope
from layerdiff.numerics.formats import BFLOAT16, Array

_DISTINCT_ROLES = ("embed", "scores", "attn_out", "ffn_out", "logits")
"""Scaling any other linear step gives the same result as scaling one of these."""


def _times(value: float) -> Callable[[Array], Array]:
    return partial(np.multiply, np.float32(value))


def _imitable(site: Site[Operation]) -> tuple[float, float]:
    """The factors that a chain of casts gives if each cuts values to bfloat16."""
    return (0.97, 1.0) if site.working == BFLOAT16 and site.node.role != "scores" else (0.0, 0.0)


def _known_factors(graph: Graph) -> dict[str, float]:
    width, query = graph["embed"].width, graph[graph.by_role.get("q", ["embed"])[0]]
    heads = query.heads or 1
    head_size = query.width / heads
    sizes = {
        "√width": width**0.5,
        "√head size": head_size**0.5,
        "head size": head_size,
        "√heads": heads**0.5,
        "√(head size × heads / width)": (query.width / width) ** 0.5,
        "√2": 2**0.5,
        "ln 2": float(np.log(2)),
    }
    return sizes | {f"1 / {name}": 1 / value for name, value in sizes.items()}


def _other_score_scales(scores: Scores, width: int) -> dict[str, float]:
    """The factors that give the usual scales, for a model that has one of its own."""
    scales = {
        "1 / √head size": scores.head_size**-0.5,
        "1 / √(width / heads)": (width / len(scores.head_map)) ** -0.5,
        "no scale": 1.0,
        "no square root": scores.scale**2,
    }
    return {f"{name} in place of the model's scale": value / scores.scale for name, value in scales.items()}


@fault(
    "scale.attention_factor",
    Rope,
    does="RoPE scales its result by the wrong attention factor",
    needs="cosines and sines times the attention factor of YaRN or LongRoPE, once",
    fix="multiply the tables by the factor or, where whole heads turn, the scores by its square",
)
def _attention_factor(site: Site[Rope]) -> Iterator[Family]:
    if (right := site.operation.magnitude) != 1:
        known = {"it is left out": 1.0, "applied twice": right**2, "its square root": right**0.5}
        yield Family("factor", lambda value: change(magnitude=value), (1.0, right**2), right, known)


@fault(
    "scale.constant",
    Operation,
    does="The result is multiplied by a constant",
    needs="scores scaled by 1/√head size or as the config says, Gemma's embedding by √width, and no other constant",
    fix="find the factor that is missing, doubled or taken from the wrong size",
)
def _constant(site: Site[Operation]) -> Iterator[Family | Variant]:
    known, rare = _known_factors(site.graph), site.node.role not in _DISTINCT_ROLES
    operation = site.operation
    edit: Callable[[Callable[[Array], Array]], Edit] = after
    usual: tuple[float, ...] = ()
    if isinstance(operation, Scores | Linear) and operation.cap:
        edit = partial(before, 0)  # a scale comes before the cap
    if isinstance(operation, Scores) and not np.isclose(operation.scale, operation.head_size**-0.5):
        known = _other_score_scales(operation, site.graph["embed"].width)
    elif isinstance(operation, Embed) and operation.scale != 1:
        known, usual = {**known, "1 / √width": 1 / operation.scale}, (1 / operation.scale, operation.scale)
    elif isinstance(operation, Embed):  # through many layers, a fit does not find its way to a large factor
        usual = (known["√width"],)
    elif isinstance(operation, Scores) and operation.head_size != 64:
        usual = (known["√head size"], known["1 / √head size"])
    at_end = site.evidence is not None and site.evidence.node.name == site.node.name
    if at_end or not rare or isinstance(site.operation, Norm | Add) or site.node.role == "ffn_gate":
        rare &= not at_end
        grid = (1 / 8, 0.7, 1.4, 8) if site.node.role in ("scores", "embed") else (0.5, 2)
        yield Family(
            "factor", lambda value: edit(_times(value)), grid + usual, 1.0, known, rare=rare, imitable=_imitable(site)
        )
        yield Variant(after(np.negative), "by −1", {"factor": -1}, rare=True)


@fault(
    "scale.term",
    (Linear, Add, Embed),
    does="One term of a sum is multiplied by a constant",
    needs="the terms as they are",
    fix="find the factor on that term",
)
def _term(site: Site[Linear | Add | Embed]) -> Iterator[Family]:
    known, operation = _known_factors(site.graph), site.operation
    if isinstance(operation, Embed):
        for field in ("table", "position_table") if operation.position_table else ():
            edit = partial(lambda field, value: view(field, _times(value)), field)
            yield Family("factor", edit, (0.5, 2, 27), 1.0, known, {"term": field}, rare=field != "table")
    elif isinstance(operation, Add) or operation.bias:
        terms = ("stream", "branch") if isinstance(operation, Add) else ("product",)
        for index, term in enumerate(terms):
            edit = partial(lambda index, value: before(index, _times(value)), index)
            yield Family(
                "factor", edit, (0.5, 2), 1.0, known, {"term": term}, site.evidence is None, imitable=_imitable(site)
            )


@fault(
    "scale.input",
    (Softmax, Activation),
    does="The operation multiplies its input by a constant",
    needs="the input as it is",
    fix="find the factor; a softmax with exp2 needs its scores times log2(e)",
)
def _input(site: Site[Operation]) -> Iterator[Family]:
    if site.own:
        yield Family(
            "factor", lambda value: before(0, _times(value)), (1 / 8, 0.7, 1.4, 8), 1.0, _known_factors(site.graph)
        )


@fault(
    "scale.by_length",
    Scores,
    does="Scores are divided by the root of the number of keys",
    needs="the scale that the config gives",
    fix="take the head size from the last axis of the keys",
)
def _by_length(site: Site[Scores]) -> Iterator[Variant]:
    def compute(inner: Operation, context: Context, queries: Array, *rest: Array) -> Array:
        factors = context.run.call_stop[context.rows, None] ** -0.5 / site.operation.scale
        return inner.apply(context, queries * factors.astype(np.float32), *rest)

    yield Variant(around(compute), rare=True)


@fault(
    "scale.by_layer",
    Scores,
    does="Scores are scaled by the layer's number",
    needs="the scale that the config gives",
    fix="divide by the layer number only where scale_attn_by_inverse_layer_idx is set",
)
def _by_layer(site: Site[Scores]) -> Iterator[Variant]:
    def edit(power: int, node: Node) -> Node | None:
        return before(0, _times(((node.layer or 0) + 1.0) ** power))(node)

    yield Variant(partial(edit, -1), "divided by layer + 1", {"power": -1})
    yield Variant(partial(edit, 1), "multiplied by layer + 1", {"power": 1}, rare=True)
