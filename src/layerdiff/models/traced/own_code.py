"""The operation for whatever is none of ours: the model's own code, run from pinned values to the next boundary.

Each replay starts the whole model, so that masks, positions and tables are made as they always are. Modules that have
no part in the result return zeros at once, and the run ends where the result appears.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from layerdiff.errors import InputError
from layerdiff.graph.black_box import BlackBox
from layerdiff.graph.node import Context
from layerdiff.models.traced.altering import Altering
from layerdiff.models.traced.loading import cause_of, quietly
from layerdiff.models.traced.network import Arguments, Call, Network, name_of, standing_alone
from layerdiff.models.traced.noise import Rounder
from layerdiff.models.traced.steps import PRODUCTS, Site
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import EXACT

_FEWEST_TOKENS = 2  # a single token takes other paths through a model

StandIn = Callable[[int], Any]
"""Gives zeros in the form of a module's output, for a number of tokens."""


@dataclass(frozen=True)
class Stretch:
    """The part of a forward call from some sites to another."""

    network: Network
    stand_ins: Mapping[Call, StandIn]
    pins: Mapping[Site, Sequence[tuple[int, Array | None]]]
    """For each site, the inputs that fill it, with their columns unless one fills it all."""
    target: Site
    running: frozenset[Call]

    def run(self, tokens: Array, inputs: Sequence[Array], rounder: Rounder | None = None) -> Array:
        """From `[tokens, width]` to the same."""
        count = max(len(tokens), _FEWEST_TOKENS)
        ids = torch.from_numpy(np.resize(tokens, (1, count)).astype(np.int64))
        pinned: dict[tuple[Call, str], Tensor] = {}
        for site, parts in self.pins.items():
            rows = np.zeros((count, int(np.prod(site.layout.shape))), np.float32)
            for index, columns in parts:
                rows[: len(tokens), slice(None) if columns is None else columns] = inputs[index]
            pinned[site.call, site.side] = torch.from_numpy(site.layout.from_rows(rows))
        if rounder:
            rounder.follow(ids, *pinned.values())
        try:
            with rounder or nullcontext():
                self.network.run(ids, _Visit(self, pinned, count))
        except _Reached as reached:
            return self.target.layout.as_rows(reached.tensor.numpy())[: len(tokens)]
        raise LookupError(f"{self.target.label} did not run")


class _Reached(BaseException):
    """Ends a run. The model's code must not catch it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


@dataclass(frozen=True)
class _Visit:
    stretch: Stretch
    pinned: Mapping[tuple[Call, str], Tensor]
    count: int

    def __call__(self, call: Call, forward: Callable[..., Any], arguments: Arguments) -> Any:
        positional, named = self._cross(call, "input", arguments)
        if call not in self.stretch.running and call in self.stretch.stand_ins:
            return self._cross(call, "output", self.stretch.stand_ins[call](self.count))
        watched = self._matters(call, "product")
        with _FirstProduct(lambda values: self._cross(call, "product", values)) if watched else nullcontext():
            output = forward(*positional, **named)
        return self._cross(call, "output", output)

    def _matters(self, call: Call, side: str) -> bool:
        return (call, side) in self.pinned or (call, side) == (self.stretch.target.call, self.stretch.target.side)

    def _cross(self, call: Call, side: str, values: Any) -> Any:
        if not self._matters(call, side):
            return values
        values, tensor = standing_alone(values)
        assert tensor is not None
        if (call, side) not in self.pinned:
            raise _Reached(tensor)
        # In place, because the caller may keep it under another name, as it does with the residual stream.
        tensor.copy_(self.pinned[call, side].reshape(tensor.shape))
        return values


class _FirstProduct(TorchDispatchMode):
    def __init__(self, found: Callable[[Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._found: Callable[[Tensor], Tensor] | None = found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._found and name_of(func) in PRODUCTS:
            found, self._found = self._found, None
            return found(result)
        return result


@dataclass(frozen=True)
class OwnCode(BlackBox):
    module: str
    """The path of the module whose code it is."""
    stretch: Stretch = field(repr=False, compare=False)
    by_row: bool
    """Whether a row of the result depends neither on other rows nor on its position."""
    recurrent: bool
    """Whether it may carry a state from token to token."""
    expanded: int | None
    """In latent attention, the input that holds both the keys and the values."""

    def apply(self, context: Context, *inputs: Array) -> Array:
        network, rounding = self.stretch.network, context.rounding
        rows = context.rows if self.by_row else np.arange(context.rows[-1] + 1)
        lanes = max(rounding.samples + 1, *map(len, inputs), 1)
        one_draw = copy.copy(rounding)
        one_draw.samples = min(rounding.samples, 1)
        results, scores = [], list[Tensor]()
        weights = {
            name if name in network.shelf.weights else f"{self.module}.{name}": weight
            for name, weight in self.parameters.items()
        }
        with network.lock, network.shelf.using(weights), quietly():
            for lane in range(lanes):
                rounder = None if rounding is EXACT else Rounder(one_draw, lane, network.shelf, scores)
                values = [each[lane % len(each), : len(rows)] for each in inputs]
                if rounder and self.expanded is not None:
                    rounder.absorb(values[self.expanded], inputs[self.expanded][0, : len(rows)])
                try:
                    with Altering(self) if self.swap or self.score_factor not in (None, 1) else nullcontext():
                        result = self.stretch.run(context.run.tokens[rows], values, rounder)
                except Exception as error:
                    if all(np.isfinite(each).all() for each in values):
                        raise InputError(
                            f"transformers could not compute {self.module} for {len(rows)} tokens "
                            f"({cause_of(error)}). Use a shorter input."
                        ) from error
                    result = np.full((len(rows), int(np.prod(self.stretch.target.layout.shape))), np.nan, np.float32)
                results.append(result if self.by_row else result[context.rows])
        stacked = np.stack(results).astype(np.float32, copy=False)
        if self.recurrent and rounding.samples:
            # After the first call, an engine may round its state at every token, where this run takes them at once.
            steps = (context.rows - context.run.call_lengths[0] + 1).clip(0).astype(np.float32)
            stacked += (rounding.at("intermediate", stacked) - stacked) * np.sqrt(steps)[:, None]
        return stacked
