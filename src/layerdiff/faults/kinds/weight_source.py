"""Operations that use another tensor than their weight."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from layerdiff.faults.definition import Site, Variant, fault
from layerdiff.faults.edits import before, change, view
from layerdiff.faults.sources import other_tensors
from layerdiff.graph.experts import Experts
from layerdiff.graph.node import Node, Operation
from layerdiff.graph.operations import Embed, Linear, Norm

_NEEDS = "the tensor that the file holds for this operation"


def _main_field(operation: Operation) -> str:
    return "table" if isinstance(operation, Embed) else "weight"


@fault(
    "weight_source.zeros",
    (Linear, Norm, Embed),
    does="The weight is all zeros",
    needs=_NEEDS,
    fix="check that the loader sets this weight, and make it fail on any tensor that it leaves unset",
    in_experts=True,
)
def _zeros(site: Site[Operation]) -> Iterator[Variant]:
    edit = (
        before(0, np.zeros_like)
        if isinstance(site.operation, Linear)
        else view(_main_field(site.operation), np.zeros_like)
    )
    yield Variant(edit, rare=site.node.role not in ("attn_out", "ffn_out", "logits"))


@fault(
    "weight_source.other_tensor",
    (Linear, Norm, Embed),
    does="The operation uses another tensor of the same shape",
    needs=_NEEDS,
    fix="check the name, the layer index and the offset by which this weight is loaded",
)
def _other_tensor(site: Site[Operation]) -> Iterator[Variant]:
    if site.node.role != "logits":
        yield from other_tensors(site, _main_field(site.operation))


@fault(
    "weight_source.other_experts",
    Experts,
    does="The layer uses the experts of another layer",
    needs=_NEEDS,
    fix="check the layer index by which the experts are loaded or cached",
)
def _other_experts(site: Site[Experts]) -> Iterator[Variant]:
    def taken_from(layer: Callable[[int], int], node: Node) -> Node | None:
        source = site.graph.nodes.get(f"layers.{layer(node.layer or 0)}.{node.role}")
        other = source.operation.core if source and source.name != node.name else None
        return change(experts=other.experts)(node) if isinstance(other, Experts) else None

    layers: dict[str, Callable[[int], int]] = {
        "the previous layer's": lambda layer: layer - 1,
        "the next layer's": lambda layer: layer + 1,
        "layer 0's": lambda layer: 0,
    }
    for name, layer in layers.items():
        yield Variant(partial(taken_from, layer), name, {"source": name})


@fault(
    "weight_source.tied_head",
    Linear,
    does="The embedding table is used as the output head",
    needs="this model's own head weight",
    fix="tie the head only where tie_word_embeddings is set and the file has no head",
)
def _tied_head(site: Site[Linear]) -> Iterator[Variant]:
    table = site.graph["embed"].operation.core.weights().get("table")
    if site.node.role == "logits" and table and table.name != site.operation.weight.name:
        yield Variant(change(weight=table))
