"""Runs any node through its own reference operation, one forward call at a time."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from layerdiff.graph.node import Context, Node
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import EXACT
from layerdiff.weights.store import Store

_KEPT_BYTES = 2 << 30  # of weights as float32; the rest is read again in each call


class PlainPath:
    """Holds the sequence so far, and the past rows of each value that an operation spans: its KV cache."""

    def __init__(self, model: Model, context: int) -> None:
        self._graph = model.graph
        self._store = Store(model.store.tensors)
        self._keeping = ExitStack()
        self._keeping.enter_context(self._store.keeping(_KEPT_BYTES))
        self._tokens, self._calls = np.zeros((2, context), np.int64)
        self._past: dict[str, Array] = {}

    def begin_call(self, start: int, tokens: Sequence[int]) -> None:
        """Position 0 starts a new sequence."""
        stop = start + len(tokens)
        self._tokens[start:stop] = tokens
        self._calls[start:stop] = self._calls[start - 1] + 1 if start else 0
        self._run, self._start = Run(self._tokens[:stop], self._calls[:stop]), start

    def compute(self, node: Node, inputs: Sequence[Array], rows: int) -> Array:
        """`[rows, width]` for the last `rows` tokens, from inputs with those rows."""
        keys = len(self._run)
        spanning = node.operation.spanning
        arguments = [
            (self._with_past(name, values) if index in spanning else values)[None]
            for index, (name, values) in enumerate(zip(node.inputs, inputs, strict=True))
        ]
        context = Context(self._store, self._run, EXACT, np.arange(keys - rows, keys), keys)
        with np.errstate(all="ignore"):  # a fault may overflow
            return np.array(node.operation.apply(context, *arguments)[0], np.float32)

    def _with_past(self, name: str, values: Array) -> Array:
        start, stop, node = self._start, len(self._run), self._graph[name]
        if node.width:
            if name not in self._past:
                self._past[name] = np.zeros((len(self._tokens), node.width), np.float32)
            self._past[name][start:stop] = values
            return self._past[name][:stop]
        # Rows of scores grow with the keys, and earlier queries never saw the new ones.
        grown = np.zeros((stop, node.heads, stop), np.float32)
        if start:
            grown[:start, :, :start] = self._past[name][:start, :, :start]
        grown[start:] = values.reshape(stop - start, node.heads, stop)
        self._past[name] = grown
        return grown.reshape(stop, -1)
