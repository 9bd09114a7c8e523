"""Finds the steps that are our own operations, so that the catalogue's faults apply to them as they are.

A step must use nothing but the kinds of PyTorch operation that ours needs, and give the same numbers. Numbers alone
would not do: a clamp that the probe never reaches leaves no trace in them.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from layerdiff.graph.black_box import Scale
from layerdiff.graph.node import Context, Operation
from layerdiff.graph.operations import ACTIVATIONS, Activation, Add, Embed, Linear, Norm
from layerdiff.graph.run import Run
from layerdiff.models.traced.parameters import Shelf, held
from layerdiff.models.traced.steps import COPIES, PRODUCTS, Step, in_order
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import EXACT
from layerdiff.weights.store import Weight

SAME = 1e-4
"""The relative error of a row, below which two float32 computations are of the same function."""

_SUM = COPIES | {"add", "mul", "div"}
_NORM = _SUM | {"sub", "pow", "mean", "var", "var_mean", "sqrt", "rsqrt", "native_layer_norm", "linalg_vector_norm"}
_ACTIVATION = _SUM | {"silu", "gelu", "relu", "sigmoid", "tanh", "erf", "pow"}
_POSITION_OFFSETS = (0, 1, 2)


def worst_row(found: Array, needed: Array) -> float:
    """The largest relative error of a row of `[rows, width]`."""
    if found.shape != needed.shape:
        return np.inf
    errors = np.linalg.norm(found - needed, axis=1) / (np.linalg.norm(needed, axis=1) + 1e-30)
    return float(np.nan_to_num(errors.max(), nan=np.inf))


@dataclass(frozen=True)
class Recogniser:
    shelf: Shelf
    run: Run
    """The first run."""
    readers: dict[Step, list[Step]]

    def recognise(self, step: Step) -> None:
        """Give the step its operation, if it has one. That can change its inputs to new steps."""
        flow = step.flow
        if flow.parameters & self.shelf.doubts.keys() or (flow.tokens and step.inputs):
            return
        weights = sorted((self.shelf.weights[path] for path in flow.parameters), key=lambda each: -len(each.shape))
        if not step.inputs:
            self.as_embedding(step)
        elif len(step.inputs) == 1 and weights and flow.operations <= COPIES | PRODUCTS | {"add"}:
            self._choose(step, self._linears(step, weights))
        elif flow.operations & {"mean", "native_layer_norm", "var", "linalg_vector_norm"}:
            if len(step.inputs) == 1 and flow.operations <= _NORM:
                self._choose(step, self._norms(step, weights))
        elif not weights and flow.operations <= _SUM:
            self._as_sum(step)
        elif not weights and flow.operations <= _ACTIVATION:
            self._as_activation(step)

    def as_embedding(self, step: Step) -> None:
        """For a step and all those before it together."""
        steps = in_order(step, [step])
        if not all(each.flow.operations <= _SUM | {"embedding"} for each in steps):
            return
        tables = {self.shelf.weights[path] for each in steps for path in each.flow.parameters}
        scales = {1.0, *(constant for each in steps for constant in each.flow.constants)}
        if any(len(table.shape) != 2 or table.shape[1] != step.width for table in tables) or len(tables) > 2:
            return
        options = []
        for table, *others in itertools.permutations(tables) if tables else ():
            positions: list[Weight | None] = [
                _part(each, np.arange(first, each.shape[0])) for each in others for first in _POSITION_OFFSETS
            ]
            if table.shape[0] > self.run.tokens.max():
                options += [Embed(table, each, scale=scale) for each in positions or [None] for scale in sorted(scales)]
        if self._choose(step, options, []):
            step.inputs = []

    def split(self, step: Step, columns: Sequence[Array]) -> list[Step] | None:
        """A step for each part of a fused projection, to take its place."""
        fused = step.operation
        whole = np.array_equal(np.sort(np.concatenate(columns)), np.arange(step.width))
        if not isinstance(fused, Linear) or not whole or len(self.readers[step]) > 1:
            return None
        for each in columns:
            part = Linear(_part(fused.weight, each), fused.bias and _part(fused.bias, each))
            step.parts.append((Step(step.values[:, each], step.layer, step.inputs, step.flow, operation=part), each))
        parts = [part for part, _ in step.parts]
        (reader,) = self.readers[step]
        reader.inputs = [each for source in reader.inputs for each in (parts if source is step else [source])]
        return parts

    def error(self, operation: Operation, inputs: Sequence[Array], needed: Array) -> float:
        context = Context(self.shelf.store, self.run, EXACT, self.run.positions, len(self.run))
        with np.errstate(all="ignore"):
            return worst_row(operation.apply(context, *(each[None] for each in inputs))[0], needed)

    def _choose(
        self, step: Step, options: Iterator[Operation] | Sequence[Operation], inputs: Sequence[Array] | None = None
    ) -> bool:
        values = [each.values for each in step.inputs] if inputs is None else inputs
        errors = [(self.error(option, values, step.values), option) for option in options]
        least, best = min(errors, key=lambda each: each[0], default=(np.inf, None))
        if least < SAME:
            step.operation = best
        return least < SAME

    def _linears(self, step: Step, weights: list[Weight]) -> Iterator[Operation]:
        matrix, *biases = weights
        shape, bias = (step.width, step.inputs[0].width), next(iter(biases), None)
        if [each.shape for each in biases] in ([], [shape[:1]]):
            if matrix.shape == shape:
                yield Linear(matrix, bias)
            if matrix.shape == shape[::-1]:
                turned = matrix.viewed(np.transpose) if matrix.reader else replace(matrix, transposed=True)
                yield Linear(replace(turned, shape=shape), bias)

    def _norms(self, step: Step, weights: list[Weight]) -> Iterator[Operation]:
        weights = weights or [self._ones(step.sites[0].layout.shape[-1])]
        shape = weights[0].shape
        fits = len(shape) == 1 and step.inputs[0].width == step.width and step.width % shape[0] == 0
        if not fits or len(weights) > 2 or weights[-1].shape != shape:
            return
        epsilons = [each for each in step.flow.constants if 0 < each < 0.1] or [0.0]
        for (weight, *bias), epsilon in itertools.product(itertools.permutations(weights), epsilons):
            for centred, offset in itertools.product((False, True), (0.0, 1.0)):
                yield Norm(weight, epsilon, bias[0] if bias else None, centred, offset)

    def _ones(self, size: int) -> Weight:
        """The weight of a norm that has none."""
        tensors = self.shelf.store.tensors
        assert isinstance(tensors, dict)
        name = f"ones({size})"
        tensors.setdefault(name, held(name, torch.ones(size), next(iter(tensors.values()))))
        return Weight(name, (size,))

    def _as_sum(self, step: Step) -> None:
        """As multiples of the inputs, added one at a time to the earliest, which is the residual stream."""
        if any(each.width != step.width for each in step.inputs):
            return
        sizes = np.linalg.norm(step.values, axis=1, keepdims=True) + 1e-30
        terms = np.stack([(each.values / sizes).reshape(-1) for each in step.inputs], axis=1).astype(np.float64)
        if not np.isfinite(terms).all():
            return
        fitted = np.linalg.lstsq(terms, (step.values / sizes).reshape(-1))[0]
        known = np.array([1.0, *(value for each in step.flow.constants if each for value in (each, 1 / each))])
        factors = [float(known[np.abs(known - each).argmin()]) for each in fitted]
        total: Step | None = None
        for source, factor in zip(step.inputs, factors, strict=True):
            term = source
            if factor != 1:
                term = Step(source.values * np.float32(factor), step.layer, [source], operation=Scale(factor))
            total = Step(total.values + term.values, step.layer, [total, term], operation=Add()) if total else term
        if total and total not in step.inputs and worst_row(total.values, step.values) < SAME:
            step.operation, step.inputs = total.operation, total.inputs

    def _as_activation(self, step: Step) -> None:
        functions = [Activation(name) for name in ACTIVATIONS if name != "identity"]
        sources, columns = step.inputs, np.arange(2 * step.width)
        if len(sources) <= 2 and all(each.width == step.width for each in sources):
            for order in itertools.permutations(sources):
                if self._choose(step, functions, [each.values for each in order]):
                    step.inputs = list(order)
                    return
        elif len(sources) == 1 and sources[0].width == len(columns):
            for halves in (columns.reshape(2, -1), columns.reshape(-1, 2).T):
                for gate, up in (halves, halves[::-1]):
                    if self._choose(step, functions, [sources[0].values[:, each] for each in (gate, up)]):
                        step.operation = step.operation if self.split(sources[0], [gate, up]) else None
                        return


def _part(weight: Weight, outputs: Array) -> Weight:
    """Some outputs of a weight."""
    shape, first = (len(outputs), *weight.shape[1:]), int(outputs[0])
    if weight.reader:
        weight = weight.viewed(lambda values: values[outputs])
    elif (np.diff(outputs) != 1).any():
        weight = replace(weight, scattered=tuple(outputs.tolist()))
    return replace(weight, shape=shape, first=first)
