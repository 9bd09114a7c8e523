"""The wrong activation function."""

from collections.abc import Callable, Iterator

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import before, chain, change
from layerdiff.graph.operations import ACTIVATIONS, Activation
from layerdiff.numerics.formats import Array

_FOREIGN: dict[str, Callable[[Array], Array]] = {
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "x × hard_sigmoid": lambda x: x * np.clip(x / 5 + 0.5, 0, 1),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "leaky_relu": lambda x: np.maximum(x, x / 100),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "silu with the sign inside flipped": lambda x: x / (1 + np.exp(x)),
}
"""Functions that no graph uses."""


def _using(function: Callable[[Array], Array]) -> Edit:
    return chain(change(function="identity"), before(0, function))


@fault(
    "activation.other",
    Activation,
    does="The feed-forward block uses another activation function",
    needs="the function that the config names (hidden_act)",
    fix="select the activation from the config",
    in_experts=True,
)
def _other(site: Site[Activation]) -> Iterator[Variant]:
    right = site.operation.function
    for name in ACTIVATIONS:
        if name not in (right, "identity"):
            yield Variant(change(function=name), f"{name}, not {right}", {"function": name}, rare=name == "tanh")
    for name, function in _FOREIGN.items():
        yield Variant(_using(function), f"{name}, not {right}", {"function": name}, rare=True)


@fault(
    "activation.shape",
    Activation,
    does="The activation function has the wrong constant",
    needs="the function that the config names (hidden_act)",
    fix="check the function's constants",
    in_experts=True,
)
def _shape(site: Site[Activation]) -> Iterator[Family]:
    def swish(slope: float) -> Edit:
        return _using(lambda x: x / (1 + np.exp(-slope * x)))

    def tanh_form(cubic: float) -> Edit:
        return _using(lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + cubic * x * x * x))))

    if site.operation.function == "silu":
        yield Family("slope", swish, (0.5, 2), 1.0, rare=True)
    elif site.operation.function == "gelu_tanh":
        yield Family("cubic", tanh_form, (1e-9, 0.0044715, 0.44715), 0.044715, rare=True, may_vanish=True)
