"""Operations that are skipped, added, doubled or out of order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import after, around, before, change
from layerdiff.faults.varieties import OddSoftmax
from layerdiff.graph.attention import Cache, Softmax
from layerdiff.graph.node import Context, Node, Operation
from layerdiff.graph.operations import Activation, Add, Embed, Linear, Norm
from layerdiff.graph.rope import Rope
from layerdiff.numerics.formats import Array

_NEEDS = "each operation of the model once, in its order, and no other"


@fault(
    "missing_or_extra_op.skipped",
    (Norm, Rope, Activation, Add, Embed, Linear, Softmax),
    does="An operation is skipped",
    needs=_NEEDS,
    fix="make sure that it is called for this model, and that its result is used",
    in_experts=True,
)
def _skipped(site: Site[Operation]) -> Iterator[Variant]:
    def passing(index: int) -> Edit:
        return around(lambda inner, context, *inputs: inputs[index])

    def zeros(values: Array) -> Array:
        return np.zeros_like(values)

    operation, node = site.operation, site.node
    if isinstance(operation, Norm):
        yield Variant(passing(0), "the norm", {"what": "norm"})
    elif isinstance(operation, Rope):
        yield Variant(passing(0), "RoPE", {"what": "rope"}, rare=site.evidence is None)
    elif isinstance(operation, Activation):
        yield Variant(change(function="identity"), "the activation function", {"what": "activation"})
        if len(node.inputs) > 1:
            yield Variant(before(1, np.ones_like), "the product with the up projection", {"what": "product"})
    elif isinstance(operation, Add):
        other = "out" if node.role == "attn_residual" else "attn_residual"
        if site.own is None:
            yield Variant(before(1, zeros), "the whole layer", {"what": "layer"}, partner=other)
        yield Variant(before(0, zeros), "the residual stream is not added", {"what": "residual"})
        yield Variant(before(1, zeros), "the branch is not added", {"what": "branch"})
    elif isinstance(operation, Embed) and operation.position_table:
        yield Variant(change(position_table=None), "the position embedding", {"what": "position embedding"})
    elif isinstance(operation, Linear) and operation.weight.shape[0] == operation.weight.shape[1]:
        yield Variant(passing(0), "the projection", {"what": "projection"}, rare=True)
    elif isinstance(operation, Softmax):
        forms: dict[str, Callable[[Array], Array]] = {
            "the softmax's division": lambda scores: np.exp(scores - scores.max(axis=-1, keepdims=True)),
            "the softmax": lambda scores: np.where(np.isneginf(scores), 0, scores),
        }
        for name, form in forms.items():
            yield Variant(change(OddSoftmax, form=form), name, {"what": name}, rare=name == "the softmax")


@fault(
    "missing_or_extra_op.twice",
    (Norm, Activation, Softmax),
    does="An operation is applied twice",
    needs=_NEEDS,
    fix="remove one of the two; a fused kernel may already include it",
)
def _twice(site: Site[Operation]) -> Iterator[Variant]:
    def compute(inner: Operation, context: Context, first: Array, *rest: Array) -> Array:
        return inner.apply(context, inner.core.apply(context, first), *rest)

    if not site.node.operation.spanning:
        yield Variant(around(compute), rare=site.node.role != "final_norm")


@fault(
    "missing_or_extra_op.clamp",
    Operation,
    does="Values are clamped",
    needs=_NEEDS,
    fix="remove the clamp, or keep these values in a type with more range",
)
def _clamp(site: Site[Operation]) -> Iterator[Variant | Family]:
    def clamped(limit: float) -> Edit:
        return after(lambda values: values.clip(-limit, limit))

    if evidence := site.own:
        limit = float(np.abs(evidence.observed).max())
        if limit and (np.abs(evidence.observed) == limit).sum() > 1:
            yield Variant(clamped(limit), f"to ±{limit:g}", {"limit": limit})
    elif site.node.role in ("q", "k", "v", "scores", "ffn_act"):
        yield Family("limit", clamped, (1, 3, 8, 50, 500), rare=True)


@fault(
    "missing_or_extra_op.sink",
    Softmax,
    does="The softmax has an extra term in its denominator, as with an attention sink",
    needs=_NEEDS,
    fix="use sinks only for models that have them",
)
def _sink(site: Site[Softmax]) -> Iterator[Variant | Family]:
    def plus(term: float, scores: Array) -> Array:
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result: Array = weights / (np.float32(term) + weights.sum(axis=-1, keepdims=True))
        return result

    yield Variant(change(OddSoftmax, sink=1.0), "a score of 0", {"score": 0})
    yield Family("term", lambda term: change(OddSoftmax, form=partial(plus, term)), (1e-6, 0.01, 1), rare=True)


@fault(
    "missing_or_extra_op.extra",
    (Linear, Cache, Add, Embed),
    does="There is an extra operation",
    needs=_NEEDS,
    fix="remove it; it belongs to another architecture or another tensor",
)
def _extra(site: Site[Operation]) -> Iterator[Variant]:
    def followed_by(role: str) -> Edit:
        def edit(node: Node) -> Node | None:
            other = site.graph.sibling(node, role) or site.graph.nodes.get(role)
            return other and _then(other, node)

        return edit

    def unit_rows(size: int, values: Array) -> Array:
        groups = values.reshape(*values.shape[:2], -1, size)
        result: Array = groups / np.sqrt(np.square(groups).mean(axis=-1, keepdims=True) + 1e-6)
        return result.reshape(values.shape)

    node = site.node
    if node.role == "v" or (node.role == "v_cache" and site.own):
        yield Variant(followed_by("k_rope"), "RoPE on the values", {"what": "rope"})
    if node.role in ("q", "k", "v", "attn_out", "ffn_out", "embed"):
        edit = after(partial(unit_rows, node.width // (node.heads or 1)))
        yield Variant(edit, "an RMS norm without a weight", {"what": "norm"}, rare=True)


@fault(
    "missing_or_extra_op.order",
    Rope,
    does="The Q and K norms come after RoPE",
    needs="the norm first, then RoPE",
    fix="swap the two",
)
def _order(site: Site[Rope]) -> Iterator[Variant]:
    def edit(node: Node) -> Node | None:
        norm = site.graph[node.inputs[0]]
        if not isinstance(norm.operation.core, Norm) or node.operation.spanning:
            return None
        return _then(norm, replace(node, inputs=(norm.inputs[0], *node.inputs[1:])))

    yield Variant(edit)


@fault(
    "missing_or_extra_op.norm_after_add",
    Add,
    does="The norm that follows a branch is applied to the sum with the residual stream",
    needs="the stream plus the normalised branch",
    fix="normalise the branch, then add it",
)
def _norm_after_add(site: Site[Add]) -> Iterator[Variant]:
    def edit(node: Node) -> Node | None:
        norm = site.graph[node.inputs[-1]]
        if not isinstance(norm.operation.core, Norm) or len(node.inputs) != 2:
            return None
        return _then(norm, replace(node, inputs=(node.inputs[0], norm.inputs[0])))

    yield Variant(edit)


def _then(other: Node, node: Node) -> Node | None:
    """The node, followed by the operation of another."""
    return around(lambda inner, context, *inputs: other.operation.core.apply(context, inner.apply(context, *inputs)))(
        node
    )
