"""The wrong activation function."""

from collections.abc import Callable, Iterator

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import (
    before,
    chain,
    change,
)
from layerdiff.graph.operations import ACTIVATIONS, Activation
from layerdiff.numerics.formats import Array


@fault(
    "activation.other",
    Activation,
    does="The feed-forward block uses another activation function",
    needs="the function that the config names (hidden_act)",
    fix="select the activation from the config",
)
def _other(site: Site[Activation]) -> Iterator[Variant]:
    right = site.operation.function
    for name in ACTIVATIONS:
        if name not in (right, "identity"):
            yield Variant(change(function=name), f"{name}, not {right}", {"function": name}, rare=name == "tanh")


@fault(
    "activation.shape",
    Activation,
    does="The activation function has the wrong constant",
    needs="the function that the config names (hidden_act)",
    fix="check the function's constants",
)
def _shape(site: Site[Activation]) -> Iterator[Family]:
    def using(function: Callable[[Array], Array]) -> Edit:
        return chain(change(function="identity"), before(0, function))

    def swish(slope: float) -> Edit:
        return using(lambda x: x / (1 + np.exp(-slope * x)))

    def tanh_form(cubic: float) -> Edit:
        return using(lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + cubic * x * x * x))))

    if site.operation.function == "silu":
        yield Family("slope", swish, (0.5, 2), 1.0, rare=True)
    elif site.operation.function == "gelu_tanh":
        yield Family("cubic", tanh_form, (1e-9, 0.0044715, 0.44715), 0.044715, rare=True)
