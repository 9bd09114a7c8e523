"""Tells partial products, which the all-reduce is yet to add up, from copies that differ."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.ranks.shards import summed
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.node import Node
from layerdiff.graph.operations import Add, Embed, Linear
from layerdiff.graph.run import spread_out
from layerdiff.models.model import Model
from layerdiff.numerics.distance import distance
from layerdiff.numerics.formats import FLOAT32, Array, Format
from layerdiff.trace.trace import Record

_ROWS = 16
_CLOSE = 0.03  # relative distance; more than any rounding of a sum


@dataclass(frozen=True)
class Summing:
    """How the partial products of one role become its value."""

    format: Format
    """That of the partial products, which their sum no longer shows."""
    adds_bias: bool
    """The engine adds the bias after the all-reduce."""

    def total(self, records: Sequence[Record], node: Node, model: Model) -> Record:
        bias = node.operation.weights().get("bias") if self.adds_bias else None
        total = replace(summed(records), type=records[0].type if self.format == FLOAT32 else self.format.name)
        return replace(total, load=lambda: total.load() + bias.read(model.store)) if bias else total


def find_summing(name: str, views: Sequence[Binding], differing: Collection[str], model: Model) -> Summing | None:
    """None unless the ranks' values of a node are the terms of a sum. `views` hold what each rank has."""
    node, first = model.graph[name], views[0].observed[name]
    pins = {each: observation for each, observation in views[0].observed.items() if each not in differing}
    evaluator = Evaluator(model.graph, model.store, views[0].run, pins)
    rows = spread_out(first.rows, _ROWS)
    copies = np.stack([view.observed[name].select(rows) for view in views])
    expected = next(evaluator.values({name: rows}))[1][0, :, : copies.shape[-1]]
    copies = copies[..., : expected.shape[-1]]
    weight = node.operation.weights().get("bias") if isinstance(node.operation, Linear) else None
    bias = weight.read(model.store)[: expected.shape[-1]] if weight else np.zeros(expected.shape[-1], np.float32)

    def extra_biases(values: Array) -> float:
        return float((values - expected).mean(axis=0) @ bias / max(bias @ bias, 1e-30))

    def error(values: Array) -> float:
        return distance(values - extra_biases(values) * bias, expected)

    total = copies.sum(axis=0)
    is_branch = any(isinstance(each.operation, Add) and each.inputs[-1] == name for each in model.graph)
    # A fault may leave even the sum far from right, so where sums are usual it takes evidence against one.
    usual = is_branch or isinstance(node.operation, Linear | Embed)
    if not (error(total) <= max(2 * min(map(error, copies)), _CLOSE) if usual else error(total) < _CLOSE):
        return None
    if all(distance(each, copies[0]) < _CLOSE for each in copies):
        return None
    lacks_bias = abs(extra_biases(total) + 1) < 0.25
    return Summing(first.format, lacks_bias and _bias_comes_later(name, views, evaluator))


def _bias_comes_later(name: str, views: Sequence[Binding], evaluator: Evaluator) -> bool:
    """Whether the next captured value has the bias that the partial products lack, or there is none to tell."""
    order, observed = evaluator.graph.order, views[0].observed
    later = next((each for each in evaluator.pins if order[each] > order[name]), None)
    if later is None:
        return True
    bare = replace(
        observed[name], read=lambda indices: np.sum([view.observed[name].read(indices) for view in views], 0)
    )
    rows = spread_out(observed[later].rows, _ROWS)
    with_bias, without = (
        distance(observed[later].select(rows), next(replace(evaluator, pins=pins).values({later: rows}))[1][0])
        for pins in (evaluator.pins, {**evaluator.pins, name: bare})
    )
    return not without < with_bias / 2
