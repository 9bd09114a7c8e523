"""Soft caps, c × tanh(x / c), that are missing, extra, misshapen or misplaced."""

from collections.abc import Callable, Iterator

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import after, chain, change
from layerdiff.faults.varieties import OddSoftmax
from layerdiff.graph.attention import Scores, Softmax
from layerdiff.graph.node import Operation
from layerdiff.graph.operations import Linear
from layerdiff.numerics.formats import Array

_NEEDS = "c × tanh(x / c) on the scaled scores before the mask, and on the logits, each where the config gives a c"


@fault(
    "missing_or_extra_op.soft_cap_missing",
    (Scores, Linear),
    does="The soft cap is not applied",
    needs=_NEEDS,
    fix="apply attn_logit_softcapping and final_logit_softcapping; some attention kernels accept a cap and ignore it",
)
def _missing(site: Site[Scores | Linear]) -> Iterator[Variant]:
    if site.operation.cap:
        yield Variant(change(cap=None))


@fault(
    "missing_or_extra_op.soft_cap",
    (Scores, Linear),
    does="Values are soft-capped, as c × tanh(x / c), with another c than the config gives",
    needs=_NEEDS,
    fix="cap only where the config has a soft-capping value, with that value, after the scale",
)
def _other_cap(site: Site[Scores | Linear]) -> Iterator[Family]:
    operation, known = site.operation, {}
    if operation.cap:
        other = site.graph["layers.0.scores" if site.node.role == "logits" else "logits"].operation.core
        if isinstance(other, Scores | Linear) and other.cap:
            known["the model's other cap"] = other.cap
        if isinstance(operation, Scores):
            known["as if the cap came before the scale"] = operation.cap * operation.scale
    if site.node.role in ("scores", "logits"):
        grid = (5, 30, 50, 300, *known.values())
        yield Family("cap", lambda cap: change(cap=cap), grid, operation.cap, known, {"of": site.node.role})


@fault(
    "missing_or_extra_op.soft_cap_form",
    (Scores, Linear, Softmax),
    does="The soft cap is put together wrongly",
    needs=_NEEDS,
    fix="divide, take the tanh and multiply, once, before the mask",
)
def _form(site: Site[Scores | Linear | Softmax]) -> Iterator[Variant]:
    def instead(function: Callable[[Array], Array]) -> Edit:
        return chain(change(cap=None), after(function))

    is_softmax = isinstance(site.operation, Softmax)
    capped: Operation = site.operation
    if is_softmax and not isinstance(capped, OddSoftmax):
        capped = site.graph[site.node.inputs[0]].operation.core
    if not isinstance(capped, Scores | Linear | OddSoftmax) or not capped.cap:
        return
    cap = np.float32(capped.cap)
    forms = {
        "c × tanh(x)": instead(lambda values: cap * np.tanh(values)),
        "tanh(x / c)": instead(lambda values: np.tanh(values / cap)),
        "it is a clamp": instead(lambda values: values.clip(-cap, cap)),
        "it is applied twice": after(lambda values: cap * np.tanh(values / cap)),
    }
    if is_softmax:
        forms = {"it comes after the mask, so hidden keys score −c": change(OddSoftmax, masked_score=-capped.cap)}
    for form, edit in forms.items():
        yield Variant(edit, form, {"form": form, "cap": capped.cap})
