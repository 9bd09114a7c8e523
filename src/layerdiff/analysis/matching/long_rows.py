"""Keeps the memory of matching linear in the tokens, where a tensor that holds only late ones makes it run them all."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.graph.attention import Softmax
from layerdiff.graph.node import Context, Graph, Operation
from layerdiff.numerics.formats import Array

_ROWS = 64


@dataclass(frozen=True)
class _Attention(Operation):
    """From queries, keys and values to the heads' output, a few rows at a time."""

    scores: Operation
    softmax: Operation
    mix: Operation

    @property
    def spanning(self) -> tuple[int, ...]:
        return 1, 2

    def apply(self, context: Context, *inputs: Array) -> Array:
        queries, keys, values = inputs
        parts = []
        for start in range(0, len(context.rows), _ROWS):
            rows = context.rows[start : start + _ROWS]
            part = replace(context, rows=rows, keys=context.keys if self.softmax.looks_ahead else int(rows[-1]) + 1)
            scores = self.scores.apply(part, queries[:, start : start + _ROWS], keys[:, : part.keys])
            parts.append(self.mix.apply(part, self.softmax.apply(part, scores), values[:, : part.keys]))
        return np.concatenate(parts, axis=1)


def without_score_matrices(graph: Graph) -> Graph:
    """The same values, with scores and probabilities inside the node that reads them."""
    nodes, readers = dict(graph.nodes), Counter(source for node in graph for source in node.inputs)
    for mix in graph:
        if mix.operation.spanning != (1,) or not isinstance((softmax := graph[mix.inputs[0]]).operation, Softmax):
            continue
        scores = graph[softmax.inputs[0]]
        plain = len(scores.inputs) == len(mix.inputs) == 2 and scores.operation.spanning == (1,)
        if plain and readers[scores.name] == readers[softmax.name] == 1:
            operation = _Attention(scores.operation, softmax.operation, mix.operation)
            nodes[mix.name] = replace(mix, operation=operation, inputs=(*scores.inputs, *mix.inputs[1:]))
            del nodes[scores.name], nodes[softmax.name]
    return Graph(nodes.values())
