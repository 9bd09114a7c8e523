"""Replays a tensor-parallel engine that leaves out an all-reduce. Each rank is a lane of the evaluation."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from layerdiff.analysis.judge import Comparison, compare, tally
from layerdiff.analysis.observation import Observation
from layerdiff.analysis.replay import CAREFUL_SAMPLES, Replay
from layerdiff.faults.edits import Wrapped
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.node import Context, Graph, Node, Operation
from layerdiff.graph.operations import Embed, Linear, Norm
from layerdiff.graph.plan import Pin
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import Rounding

_ROWS = 64


@dataclass(frozen=True)
class Unreduced:
    roles: tuple[str, ...]
    """The operations whose partial results are not added up."""
    errors: dict[str, float]
    """For each node that this reproduces on all ranks, the error that is left."""


@dataclass(frozen=True)
class _EachRank:
    """A pin with a lane for each rank."""

    copies: Sequence[Observation]

    @property
    def rows(self) -> Array:
        return self.copies[0].rows

    @property
    def complete(self) -> bool:
        return self.copies[0].complete

    def pinned(self, rows: Array, keys: int, rounding: Rounding) -> tuple[Array, Array | None]:
        return np.stack([copy.select(rows) for copy in self.copies]), None


def find_unreduced(
    views: Sequence[Replay], failing: Sequence[str], differing: Collection[str], summed: Collection[str]
) -> Unreduced | None:
    """The missing all-reduces that reproduce the first of the `failing` nodes, and as many others as any do."""
    first = views[0]
    observed = {name: each for name, each in first.observed.items() if name not in summed}
    pins: dict[str, Pin] = {
        name: _EachRank([view.observed[name] for view in views]) if name in differing else each
        for name, each in observed.items()
    }
    wanted = {name: observed[name].rows[:_ROWS] for name in failing}
    unsummed = (replace(view, observed={name: view.observed[name] for name in observed}) for view in views)
    noise = [dict(view.yardsticks(wanted, CAREFUL_SAMPLES)) for view in unsummed]

    def judge(name: str, lanes: Array) -> Iterator[Comparison]:
        lanes = np.broadcast_to(lanes, (len(views), *lanes.shape[1:]))
        for view, yardsticks, lane in zip(views, noise, lanes, strict=True):
            values = view.observed[name].select(wanted[name])
            yardstick = replace(yardsticks[name], expected=lane[:, : values.shape[1]])
            yield compare(tally(values[:, : lane.shape[1]], yardstick, None))

    found = []
    for roles, bias_everywhere in _hypotheses(first.graph):
        changes = {node.name: _on_ranks(node, first.graph, len(views), roles, bias_everywhere) for node in first.graph}
        evaluator = Evaluator(first.graph.edited(changes), first.store, first.run, pins)
        results: Mapping[str, list[Comparison]] = {
            name: list(judge(name, lanes)) for name, lanes in evaluator.values(wanted)
        }
        errors = {
            name: max(each.error for each in result)
            for name, result in results.items()
            if not any(each.fails for each in result)
        }
        if failing[0] in errors:
            found.append(Unreduced(roles, errors))
    return max(found, key=lambda each: len(each.errors), default=None)


def _divided_by_input(node: Node, graph: Graph) -> bool:
    """Products that read the stream are divided by their outputs, and those that write to it by their inputs."""
    return isinstance(node.operation, Linear) and not isinstance(graph[node.inputs[0]].operation, Norm)


def _hypotheses(graph: Graph) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The fewest missing first, each with whether every rank adds the bias."""
    products = {node.role: node for node in graph if _divided_by_input(node, graph)}
    yield ("embed",), False
    for roles in (each for count in (1, 2) for each in combinations(products, count)):
        yield roles, False
        if any("bias" in products[role].operation.weights() for role in roles):
            yield roles, True


def _on_ranks(node: Node, graph: Graph, ranks: int, unreduced: Collection[str], bias_everywhere: bool) -> Node:
    def own(size: int) -> Array:
        """`[ranks, size]`: which indices each rank holds."""
        mask: Array = np.arange(size) // -(-size // ranks) == np.arange(ranks)[:, None]
        return mask

    def own_tokens(vocabulary: int, inner: Operation, context: Context) -> Array:
        values: Array = inner.apply(context) * own(vocabulary)[:, context.run.tokens[context.rows], None]
        return values

    def own_outputs(inner: Operation, context: Context, values: Array) -> Array:
        result = inner.apply(context, values)
        return result if len(result) == 1 else (result * own(node.width)[:, None]).sum(axis=0, keepdims=True)

    def own_inputs(inner: Operation, context: Context, values: Array) -> Array:
        result = inner.apply(context, values * own(values.shape[-1])[:, None])
        if (bias := inner.weights().get("bias")) and not bias_everywhere:
            result[1:] -= bias.read(context.store)
        return result

    operation = node.operation
    if isinstance(operation, Embed) and node.role in unreduced:
        operation = Wrapped(operation, partial(own_tokens, operation.table.shape[0]))
    elif isinstance(operation, Linear) and not _divided_by_input(node, graph):
        operation = Wrapped(operation, own_outputs)
    elif node.role in unreduced:
        operation = Wrapped(operation, own_inputs)
    return replace(node, operation=operation)
