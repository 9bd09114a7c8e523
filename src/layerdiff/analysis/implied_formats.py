"""The formats of values that were not captured, but that can be worked out to their last bit from those that were."""

from collections.abc import Iterator, Mapping

import numpy as np

from layerdiff.analysis.observation import Observation
from layerdiff.graph.node import Graph
from layerdiff.graph.operations import Add, Linear
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, Format
from layerdiff.weights.store import Store

_ROWS, _STEPS = 4, 12
_FEWEST_VALUES = 24


def branch_format(graph: Graph, observed: Mapping[str, Observation]) -> Format:
    """That of all the branches which are added to a float32 residual stream, where no product of a layer shows it."""
    if any(isinstance(each.node.operation, Linear) and each.node.layer is not None for each in observed.values()):
        return FLOAT32
    steps, formats = list(_residual_steps(graph, observed)), []
    for role in {after.node.role for _, after, _ in steps}:
        own = [step for step in steps if step[1].node.role == role]
        shown = [each for index in spread_out(np.arange(len(own)), _STEPS) if (each := _added_format(*own[index]))]
        # Where one branch dwarfs the other their sum looks wider than they are, so the narrowest third decides.
        formats += sorted(shown, key=lambda each: each.bits)[len(shown) // 3 :][:1]
    return max(formats, key=lambda each: each.bits, default=FLOAT32)


def _residual_steps(
    graph: Graph, observed: Mapping[str, Observation]
) -> Iterator[tuple[Observation, Observation, int]]:
    """Captured values of the stream, and the number of additions between them: one or two."""
    for after in observed.values():
        node = after.node
        for additions in (1, 2):
            if isinstance(node.operation, Add) and (node := graph[node.inputs[0]]).name in observed:
                yield observed[node.name], after, additions
                break


def _added_format(first: Observation, second: Observation, additions: int) -> Format | None:
    rows, columns = np.intersect1d(first.rows, second.rows)[-_ROWS:], min(first.columns, second.columns)
    if not len(rows):
        return None
    before, after = (each.select(rows)[:, :columns] for each in (first, second))
    with np.errstate(all="ignore"):
        added, size = after - before, np.maximum(np.abs(before), np.abs(after))
        telling = np.abs(added) > size / 16  # so that a float32 sum has kept 20 bits of it
    if telling.sum() < _FEWEST_VALUES // 2:
        return None
    added, slack = added[telling], size[telling] * 2.0**-22
    for each in (BFLOAT16, FLOAT16):
        # The sum of two branches of like size has two more bits. Of the next wider format's sums, a third fit.
        if (np.abs(Format("sum", each.bits + 2 * (additions - 1)).round(added) - added) <= slack).mean() > 0.5:
            return each
    return FLOAT32


def input_format(observation: Observation, store: Store) -> Format:
    """That of the input of a product with far more outputs than inputs, as the one that gives the logits has."""
    product = observation.node.operation
    if not isinstance(product, Linear) or product.bias or product.cap:
        return FLOAT32
    inputs = product.weight.shape[1]
    if observation.columns < 2 * inputs:
        return FLOAT32
    weight = np.concatenate(list(product.weight.blocks(store, min(observation.columns, 4 * inputs))))
    results = observation.select(spread_out(observation.rows, _ROWS))[:, : len(weight)]
    for cast in (FLOAT32, *(each for each in (BFLOAT16, FLOAT16) if not each.holds(weight))):
        values, uncertainty = _solve(cast.round(weight), results)
        for each in (BFLOAT16, FLOAT16):
            telling = np.abs(values) * 2.0**-each.bits > 20 * uncertainty
            fits = np.abs(each.round(values) - values) < 3 * uncertainty  # by chance, three in ten at most
            if telling.sum() >= _FEWEST_VALUES and fits[telling].mean() > 0.9:
                return each
    return FLOAT32


def _solve(weight: Array, results: Array) -> tuple[Array, Array]:
    """The inputs `[rows, inputs]` that give `results` `[rows, outputs]`, and their standard errors."""
    weight = weight.astype(np.float64)
    inverse = np.linalg.inv(weight.T @ weight + 1e-20 * np.eye(weight.shape[1]))  # an input may have no weights at all
    values = results @ weight @ inverse
    scatter = np.square(results - values @ weight.T).sum(axis=1, keepdims=True) / (len(weight) - len(inverse))
    return values, np.sqrt(scatter * np.diag(inverse))
