"""Faults that need no knowledge of what a module computes, for graphs that were traced from a model's own code."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import Wrapped, around, change, view
from layerdiff.faults.sources import other_tensors
from layerdiff.graph.black_box import BlackBox
from layerdiff.graph.node import Context, Node, Operation
from layerdiff.graph.operations import ACTIVATIONS
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array

_MOST_PARAMETERS = 12  # a module with more holds each expert by itself


def _parameters(site: Site[BlackBox], biases: bool) -> list[tuple[str, tuple[int, ...]]]:
    weights = list(site.operation.weights().items())[:_MOST_PARAMETERS]
    return [(name, weight.shape) for name, weight in weights if ("bias" in name) == biases]


def _changed(name: str, form: str, function: Callable[[Array], Array], rare: bool = False) -> Variant:
    return Variant(view(name, function), f"{name} {form}", {"parameter": name, "form": form}, rare)


def _from_elsewhere(site: Site[BlackBox], name: str) -> Iterator[Variant]:
    for each in other_tensors(site, name):
        yield replace(each, detail=f"{name} is {each.detail}", params={**each.params, "parameter": name})


@fault(
    "bias.in_module",
    BlackBox,
    does="A bias inside the module is wrong",
    needs="the module's own bias, added once",
    fix="load this bias, and add it in one place",
)
def _bias(site: Site[BlackBox]) -> Iterator[Variant]:
    for name, _ in _parameters(site, biases=True):
        yield _changed(name, "is not added", np.zeros_like)
        yield _changed(name, "is added twice", partial(np.multiply, np.float32(2)))
        yield from _from_elsewhere(site, name)


@fault(
    "weight_source.in_module",
    BlackBox,
    does="A parameter inside the module is not the file's",
    needs="the tensor that the file holds for it",
    fix="check that the loader sets this parameter, and the name and layer by which it does",
)
def _source(site: Site[BlackBox]) -> Iterator[Variant]:
    for name, shape in _parameters(site, biases=False):
        yield _changed(name, "is all zeros", np.zeros_like)
        if len(shape) == 1:
            yield _changed(name, "is all ones", np.ones_like)
        yield from _from_elsewhere(site, name)


@fault(
    "weight_layout.in_module",
    BlackBox,
    does="A parameter inside the module is read in the wrong layout",
    needs="the order of axes and values that the file has",
    fix="check how this parameter is reshaped, split and indexed",
)
def _layout(site: Site[BlackBox]) -> Iterator[Variant]:
    def transposed(values: Array) -> Array:
        return values.reshape(*values.shape[:-2], values.shape[-1], -1).swapaxes(-1, -2)

    def transposed_copy(values: Array) -> Array:
        return values.swapaxes(-1, -2).reshape(values.shape)

    def halves_swapped(axis: int, values: Array) -> Array:
        return np.roll(values, values.shape[axis] // 2, axis)

    for name, shape in _parameters(site, biases=False):
        if len(shape) > 1 and min(shape[-2:]) > 1:
            yield _changed(name, "has its last two axes the other way round", transposed)
            if shape[-1] != shape[-2]:
                yield _changed(name, "is a transposed copy, read with the original shape", transposed_copy)
        if len(shape) == 3 and shape[1] == 1:
            yield _changed(name, "has its taps in reverse order", partial(np.flip, axis=-1))
        elif len(shape) == 3:
            yield _changed(name, "has its first axis shifted by one", partial(np.roll, shift=1, axis=0), rare=True)
            for axis in (1, 2):
                yield _changed(name, f"has the halves of axis {axis} swapped", partial(halves_swapped, axis))


@fault(
    "activation.in_module",
    BlackBox,
    does="The module uses another activation function",
    needs="the function that the model's code names",
    fix="select the activation from the config",
)
def _activation(site: Site[BlackBox]) -> Iterator[Variant]:
    for right in site.operation.activations:
        for name in (each for each in ACTIVATIONS if each != right):
            detail = f"{'none' if name == 'identity' else name}, not {right}"
            yield Variant(change(swap=(right, name)), detail, {"function": name, "right": right}, name == "tanh")


@fault(
    "scale.in_module",
    BlackBox,
    does="The module's attention scores are multiplied by a constant",
    needs="the score scale that the model's code gives",
    fix="check the head size under the root, and any factor from the config or from RoPE's scaling",
)
def _score_scale(site: Site[BlackBox]) -> Iterator[Family]:
    if site.operation.score_factor:
        yield Family("factor", lambda value: change(score_factor=value), (1 / 8, 0.7, 1.4, 8), 1.0)


@fault(
    "cache.state_lost",
    BlackBox,
    does="The module forgets the tokens of earlier forward calls",
    needs="the state that the previous call left: keys and values, a recurrent state, or a convolution's last inputs",
    fix="start each call from the saved state, and save the state after it",
)
def _state_lost(site: Site[BlackBox]) -> Iterator[Variant]:
    def restarting(starts: Callable[[Run], Array]) -> Edit:
        def compute(inner: Operation, context: Context, *inputs: Array) -> Array:
            run, parts = context.run, []
            origins = starts(run)[context.rows]
            for start in np.unique(origins).tolist():
                rows = context.rows[origins == start] - start
                rest = replace(context, run=Run(run.tokens[start:], run.calls[start:]), rows=rows, keys=rows[-1] + 1)
                parts.append(inner.apply(rest, *(each[:, start:] for each in inputs)))
            return np.concatenate(parts, axis=1)

        return around(compute)

    def latest_chunk(run: Run) -> Array:
        return np.maximum.accumulate(run.call_start * ~run.decoding)

    if site.operation.spanning and site.run.calls.any():
        yield Variant(restarting(lambda run: run.call_start), "at every call", {"at": "call"})
        if latest_chunk(site.run).any() and site.run.decoding.any():
            yield Variant(restarting(latest_chunk), "at every call of several tokens", {"at": "chunk"})


@fault(
    "missing_or_extra_op.module",
    BlackBox,
    does="A step of the model is skipped, and its input goes on as it is",
    needs="every step of the model's code",
    fix="make sure that it is called for this model, and that its result is used",
)
def _skipped(site: Site[BlackBox]) -> Iterator[Variant]:
    def edit(index: int, node: Node) -> Node | None:
        def compute(inner: Operation, context: Context, *inputs: Array) -> Array:
            return inputs[index][:, context.rows] if inner.spanning else inputs[index]

        fits = index < len(node.inputs) and site.graph[node.inputs[index]].width == node.width
        return replace(node, operation=Wrapped(node.operation, compute)) if fits else None

    for index, name in enumerate(site.node.inputs):
        yield Variant(partial(edit, index), f"{site.graph[name].role} goes on", {"input": index})
