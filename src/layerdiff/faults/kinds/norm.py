"""Norms with the wrong formula."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import around, change, rebuild, view, view_gain
from layerdiff.faults.varieties import OddNorm
from layerdiff.graph.node import Context, Node, Operation
from layerdiff.graph.operations import Norm
from layerdiff.numerics.formats import Array

_NEEDS = "x / sqrt(mean(x²) + epsilon) × weight for each token, with the mean taken off first in a layer norm"


@fault(
    "norm.epsilon",
    Norm,
    does="The norm uses the wrong epsilon",
    needs="the epsilon in the config",
    fix="read epsilon from the model's config",
)
def _epsilon(site: Site[Norm]) -> Iterator[Family]:
    yield Family(
        "epsilon",
        lambda value: change(epsilon=value),
        (1e-12, 1e-6, 1e-5, 1e-3, 1e-1),
        site.operation.epsilon,
        may_vanish=True,
    )


@fault(
    "norm.epsilon_outside",
    Norm,
    does="The norm adds epsilon in the wrong place",
    needs=_NEEDS,
    fix="add epsilon to the mean square, under the root",
)
def _epsilon_outside(site: Site[Norm]) -> Iterator[Variant]:
    yield Variant(change(OddNorm, epsilon_outside=True), "after the square root")


@fault(
    "norm.weight_offset",
    Norm,
    does="The norm's weight is off by one",
    needs="1 + weight for Gemma's norms in safetensors; otherwise, and in any GGUF file, the weight as it is stored",
    fix="add 1 only for models that store weight − 1, and only once",
)
def _weight_offset(site: Site[Norm]) -> Iterator[Variant]:
    for offset in (1, -1):
        added = site.operation.offset + offset
        detail = f"weight {added:+g}" if added else "the 1 of 1 + weight is missing"
        yield Variant(view("weight", partial(np.add, np.float32(offset))), detail, {"offset": offset})


@fault(
    "norm.weight_unused",
    Norm,
    does="The norm does not apply its weight once",
    needs=_NEEDS,
    fix="load the norm's weight and multiply by it exactly once",
)
def _weight_unused(site: Site[Norm]) -> Iterator[Variant]:
    yield Variant(view_gain(np.ones_like), "it is left out")
    yield Variant(view_gain(np.square), "it is applied twice", {"times": 2}, rare=True)


@fault(
    "norm.centring",
    Norm,
    does="The norm treats the mean wrongly",
    needs=_NEEDS,
    fix="subtract the mean in a layer norm, and not in an RMS norm",
)
def _centring(site: Site[Norm]) -> Iterator[Variant]:
    centred = site.operation.centred
    yield Variant(change(centred=not centred), "it is not subtracted" if centred else "it is subtracted")
    yield Variant(change(OddNorm, centred=False, variance_only=True), "only for the variance", {"in": "variance"}, True)
    yield Variant(change(OddNorm, centred=True, raw_variance=True), "not for the variance", {"in": "values"}, True)


@fault(
    "norm.divisor",
    Norm,
    does="The norm divides its sum of squares by the wrong count",
    needs=_NEEDS,
    fix="divide by the number of values that were summed",
)
def _divisor(site: Site[Norm]) -> Iterator[Variant]:
    def dividing_by(count: Callable[[int], float]) -> Edit:
        def edit(node: Node) -> Node | None:
            size = node.operation.core.weights()["weight"].shape[0]
            return change(OddNorm, divisor=count(size) / size)(node)

        return edit

    counts: dict[str, Callable[[int], float]] = {
        "n − 1": lambda size: size - 1,
        "1": lambda size: 1,
        "n rounded up to a power of two": lambda size: 1 << (size - 1).bit_length(),
        "the model's width": lambda size: site.graph["embed"].width,
    }
    size = site.operation.weight.shape[0]
    for index, (name, count) in enumerate(counts.items()):
        if count(size) != size:
            yield Variant(dividing_by(count), f"by {name}", {"divisor": name}, rare=index > 1)


@fault(
    "norm.axis",
    Norm,
    does="The norm runs over the wrong axis",
    needs=_NEEDS,
    fix="normalise each token by itself, and each head by itself in Q and K norms",
)
def _axis(site: Site[Norm]) -> Iterator[Variant]:
    if site.node.heads:
        yield Variant(change(OddNorm, axes=(2, 3)), "over all heads together", {"over": "heads"})
    yield Variant(change(OddNorm, axes=(1, 2, 3)), "over the whole call", {"over": "call"}, rare=True)
    yield Variant(change(OddNorm, axes=(1,)), "over tokens, for each channel", {"over": "tokens"}, rare=True)


@fault(
    "norm.formula",
    Norm,
    does="The norm's steps are put together wrongly",
    needs=_NEEDS,
    fix="follow that formula step by step",
)
def _formula(site: Site[Norm]) -> Iterator[Variant]:
    def weight_first(inner: Operation, context: Context, values: Array, *rest: Array) -> Array:
        norm = cast(Norm, inner.core)
        weighted = values * np.resize(norm.weight.read(context.store) + norm.offset, values.shape[-1])
        return replace(norm, weight=norm.weight.viewed(np.ones_like), offset=0.0).apply(context, weighted)

    def bias_first(norm: Norm) -> Norm | None:
        bias = norm.bias
        if bias is None:
            return None
        return replace(norm, bias=replace(bias, reader=lambda store: bias.read(store) * norm.weight.read(store)))

    forms = {
        "no square root": change(OddNorm, power=1.0),
        "multiplied by the root, not divided": change(OddNorm, power=-0.5),
        "the weight is applied before normalising": around(weight_first),
        "the bias is added before the weight is applied": rebuild(bias_first),
    }
    for form, edit in forms.items():
        yield Variant(edit, form, {"form": form}, rare=True)
