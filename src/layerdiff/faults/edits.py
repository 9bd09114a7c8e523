"""The ways to change a node. Each function returns an edit, and edits can be stacked on one node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from layerdiff.faults.definition import Edit
from layerdiff.graph.black_box import BlackBox
from layerdiff.graph.node import Context, Node, Operation
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array, BlockFormat, Format
from layerdiff.numerics.precision import Point
from layerdiff.numerics.rounding import Rounding
from layerdiff.weights.store import Weight

Compute = Callable[..., Array]
"""Takes the inner operation, the context and the inputs."""


@dataclass(frozen=True)
class Wrapped(Operation):
    """An operation with something done around it."""

    inner: Operation
    compute: Compute
    spans: tuple[int, ...] | None = None
    ahead: bool = False

    def apply(self, context: Context, *inputs: Array) -> Array:
        return self.compute(self.inner, context, *inputs)

    @property
    def spanning(self) -> tuple[int, ...]:
        return self.inner.spanning if self.spans is None else self.spans

    @property
    def looks_ahead(self) -> bool:
        return self.ahead or self.inner.looks_ahead

    @property
    def core(self) -> Operation:
        return self.inner.core


@dataclass(frozen=True)
class Scoped(Operation):
    """A faulty operation in some rows and heads, and the right one elsewhere. It takes the inputs of both."""

    right: Operation
    faulty: Operation
    split: int
    rows: Callable[[Run], Array] | None
    heads: tuple[bool, ...] | None

    def apply(self, context: Context, *inputs: Array) -> Array:
        inside = self.rows(context.run)[context.rows, None] if self.rows else np.ones((1, 1), bool)
        faulty = self.faulty.apply(context, *inputs[self.split :])
        if self.heads:
            inside = inside & np.repeat(self.heads, faulty.shape[-1] // len(self.heads))
        return faulty if inside.all() else np.where(inside, faulty, self.right.apply(context, *inputs[: self.split]))

    @property
    def spanning(self) -> tuple[int, ...]:
        return (*self.right.spanning, *(self.split + index for index in self.faulty.spanning))

    @property
    def looks_ahead(self) -> bool:
        return self.right.looks_ahead or self.faulty.looks_ahead

    @property
    def core(self) -> Operation:
        return self.right.core


def scoped(right: Node, faulty: Node, rows: Callable[[Run], Array] | None, heads: tuple[bool, ...] | None) -> Node:
    operation = Scoped(right.operation, faulty.operation, len(right.inputs), rows, heads)
    return replace(right, operation=operation, inputs=right.inputs + faulty.inputs)


def within_scopes(edit: Edit, node: Node) -> Node | None:
    """Apply an edit to both sides of any scope that the node has, so that the edit meets a plain operation."""
    scope = node.operation
    if not isinstance(scope, Scoped):
        return edit(node)
    right = within_scopes(edit, replace(node, operation=scope.right, inputs=node.inputs[: scope.split]))
    faulty = within_scopes(edit, replace(node, operation=scope.faulty, inputs=node.inputs[scope.split :]))
    return scoped(right, faulty, scope.rows, scope.heads) if right and faulty else None


def rebuild(make: Callable[[Any], Operation | None]) -> Edit:
    """Replace the operation itself, inside whatever wraps it, by `make(operation)`."""

    def descend(operation: Operation) -> Operation | None:
        if isinstance(operation, Wrapped):
            inner = descend(operation.inner)
            return replace(operation, inner=inner) if inner and inner.spanning == operation.inner.spanning else None
        return make(operation)

    def edit(node: Node) -> Node | None:
        operation = descend(node.operation)
        return replace(node, operation=operation) if operation else None

    return edit


def change(variety: type[Operation] | None = None, /, **values: Any) -> Edit:
    """Set parameters of the operation. `variety` is a subclass of it that has more of them."""

    def make(operation: Operation) -> Operation | None:
        kind = variety or type(operation)
        wanted = {each.name: getattr(operation, each.name) for each in fields(operation)} | values
        # One role can be another operation in another layer, as where only some layers have experts.
        return kind(**wanted) if wanted.keys() <= {each.name for each in fields(kind)} else None

    return rebuild(make)


def reweigh(field: str, make: Callable[[Weight], Weight | None]) -> Edit:
    """Replace one of the operation's weights by `make(weight)`."""

    def changed(operation: Any) -> Operation | None:
        weight = operation.weights().get(field)
        weight = weight and make(weight)
        if weight and isinstance(operation, BlackBox):
            return replace(operation, parameters={**operation.parameters, field: weight})
        return replace(operation, **{field: weight}) if weight else None

    return rebuild(changed)


def view(field: str, function: Callable[[Array], Array]) -> Edit:
    """Apply `function` to the values of one of the operation's weights."""
    return reweigh(field, lambda weight: weight.viewed(function))


def view_gain(function: Callable[[Array], Array]) -> Edit:
    """Apply `function` to what a norm multiplies by: its weight plus its offset."""
    return rebuild(
        lambda norm: replace(norm, weight=norm.weight.viewed(lambda values: function(values + norm.offset)), offset=0.0)
    )


def around(compute: Compute) -> Edit:
    """Compute the node as `compute(operation, context, *inputs)`."""

    def edit(node: Node) -> Node | None:
        # Where another fault mixes the rows, the inputs hold other rows than the result, which `compute` cannot know.
        core = node.operation.core
        if 0 in node.operation.spanning and not (isinstance(core, BlackBox) and 0 in core.spanning):
            return None
        return replace(node, operation=Wrapped(node.operation, compute))

    return edit


def after(function: Callable[[Array], Array]) -> Edit:
    """Apply `function` to the result."""
    return around(lambda inner, context, *inputs: function(inner.apply(context, *inputs)))


def before(index: int, function: Callable[[Array], Array]) -> Edit:
    """Apply `function` to one input."""

    def compute(inner: Operation, context: Context, *inputs: Array) -> Array:
        return inner.apply(context, *inputs[:index], function(inputs[index]), *inputs[index + 1 :])

    return around(compute)


def across_rows(function: Callable[[Array, Run], Array]) -> Edit:
    """Apply `function` to the result for all rows up to the end of a call, `[lanes, tokens, width]`."""

    def compute(inner: Operation, context: Context, *inputs: Array) -> Array:
        whole = inner.apply(replace(context, rows=np.arange(context.keys)), *inputs)
        return function(whole, context.run)[:, context.rows]

    return lambda node: replace(
        node, operation=Wrapped(node.operation, compute, tuple(range(len(node.inputs))), ahead=True)
    )


def by_call(function: Callable[[Array], Array]) -> Edit:
    """Apply `function` to the result of each forward call, `[lanes, tokens of the call, width]`."""

    def each_call(values: Array, run: Run) -> Array:
        parts = np.split(values, run.last_rows[run.last_rows < values.shape[1] - 1] + 1, axis=1)
        return np.concatenate([function(part).reshape(part.shape) for part in parts], axis=1)

    return across_rows(each_call)


def rewire(index: int, find: Callable[[Node], Node | None]) -> Edit:
    """Read one input from the node `find(node)`."""

    def edit(node: Node) -> Node | None:
        source = find(node)
        return source and replace(node, inputs=(*node.inputs[:index], source.name, *node.inputs[index + 1 :]))

    return edit


def with_extra(find: Callable[[Node], Node | None], combine: Callable[[Array, Array], Array]) -> Edit:
    """Combine the result with the value of the node `find(node)`."""

    def compute(inner: Operation, context: Context, *inputs: Array) -> Array:
        return combine(inner.apply(context, *inputs[:-1]), inputs[-1])

    def edit(node: Node) -> Node | None:
        source = find(node)
        return source and replace(node, operation=Wrapped(node.operation, compute), inputs=(*node.inputs, source.name))

    return edit


class _RealRounding(Rounding):
    """Really rounds at some points, on top of another rounding."""

    def __init__(self, base: Rounding, points: Mapping[Point, Format | BlockFormat]) -> None:
        self._base, self._points = base, points
        for name in ("terms", "positive_sum", "spread"):
            setattr(self, name, getattr(base, name))

    def _round(self, point: Point, values: Array) -> Array:
        return self._points[point].round(values).astype(values.dtype) if point in self._points else values

    def at(self, point: Point, values: Array) -> Array:
        return self._base.at(point, self._round(point, values))

    def operand(self, values: Array, weight_type: str, weight_block: int) -> Array:
        return self._base.operand(self._round("operand", values), weight_type, weight_block)

    def frequencies(self, frequencies: Array) -> Array:
        return self._base.frequencies(self._round("frequency", frequencies))


def rounded(points: Mapping[Point, Format | BlockFormat]) -> Edit:
    """Really round at `points` inside the operation."""

    def compute(inner: Operation, context: Context, *inputs: Array) -> Array:
        result = inner.apply(replace(context, rounding=_RealRounding(context.rounding, points)), *inputs)
        return points["output"].round(result) if "output" in points else result

    return around(compute)


def chain(*edits: Edit) -> Edit:
    """All the edits that apply, one on top of the other."""

    def edit(node: Node) -> Node | None:
        result = node
        for each in edits:
            result = each(result) or result
        return None if result is node else result

    return edit


def moving_rows(sources: Callable[[Run], Array]) -> Edit:
    """Give each token the result of the token `sources(run)[token]`, or zeros where that is -1."""

    def move(values: Array, run: Run) -> Array:
        chosen = np.arange(values.shape[1])
        given = sources(run)[: len(chosen)]
        chosen[: len(given)] = given
        moved: Array = values[:, chosen.clip(0, len(chosen) - 1)] * (chosen >= 0)[:, None]
        return moved

    return across_rows(move)
