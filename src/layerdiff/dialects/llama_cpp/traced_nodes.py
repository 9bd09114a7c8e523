"""Tells which node of a traced graph each of ggml's tensors holds.

Nothing is known of how llama.cpp builds this architecture, so names count for little. A tensor is known by the weight
that made it, or by the product or the sum that reads it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from layerdiff.dialects.llama_cpp.nodes import COPIES, LOGITS, CallReader, bare_name
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.operations import Add, Embed, Linear, Norm
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Record

_MAKERS = {"MUL_MAT": Linear, "MUL": Norm, "GET_ROWS": Embed}
_LAYER = re.compile(r"\w+-(\d+)")
_BY_NAME = {"l_out": "out", "ffn_inp": "attn_residual"}
_INSIDE_ATTENTION = {"q_rope": "q", "k_rope": "k", "k_cache": "k", "v_cache": "v", "scores": "", "probs": ""}


class TracedReader(CallReader):
    """Follows the tensors of one forward call. Its base class reads the inside of attention, which all share."""

    def __init__(self, graph: Graph, file_rows: Mapping[str, tuple[str, Array]]) -> None:
        super().__init__(graph)
        self._file_rows = file_rows
        self._by_weight: dict[str, list[Node]] = defaultdict(list)
        for name, (tensor, _) in file_rows.items():
            self._by_weight[tensor].append(graph[name])
        self._named: dict[str, Record] = {}
        self._sources: dict[int, list[Record | None]] = {}
        self._made: dict[str, Record] = {}
        """By node, with the file's order of columns."""
        self._read_as: dict[str, Record] = {}

    def read(self, record: Record) -> None:
        super().read(record)
        operation = str(record.attributes.get("op", ""))
        names = [str(name) for name in record.attributes.get("sources", ())]
        sources = self._sources[id(record)] = [
            self._named.get(name) or self._named.get(bare_name(name)) for name in names
        ]
        self._named[record.name] = record
        weights, layer = [bare_name(name) for name in names], _LAYER.fullmatch(record.name)
        for node in self._readers_of(weights, operation, int(layer[1]) if layer else None):
            self._made[node.name] = record
            if operation == "MUL_MAT" and (source := sources[-1]):
                self._read_as.setdefault(node.inputs[0], source)
        if operation == "ADD" and (bias := next((name for name in weights if name.endswith(".bias")), None)):
            for node in self._by_weight.get(bias.removesuffix("bias") + "weight", ()):
                if any(self._made.get(node.name) is source is not None for source in sources):
                    self._made[node.name] = record
        elif operation == "ADD" and layer and (role := _BY_NAME.get(record.name.rpartition("-")[0])):
            self._read_as[f"layers.{layer[1]}.{role}"] = record
        if record.name == LOGITS:
            self._made.pop("logits", None)
            self._read_as["logits"] = record

    def finish(self) -> None:
        """Keep of the base class's nodes only those that mean the same in every architecture."""
        inside, known = self.nodes, self._read_as | self._made
        for node in reversed(self.graph.nodes.values()):
            self._other_term(node, known)
        self.nodes = {name: record for name, record in known.items() if name in self.graph}
        for name in self._made:
            self.nodes[name] = _columns(known[name], self._file_rows[name][1], self.graph[name].width)
        for name, record in inside.items():
            node = self.graph[name]
            if node.role in _INSIDE_ATTENTION and (source := f"layers.{node.layer}.{_INSIDE_ATTENTION[node.role]}"):
                if not node.width:
                    self.nodes[name] = record
                elif source in self._made:
                    order = self._file_rows[source][1].argsort().argsort()
                    if not (self.rotations and (np.diff(order) < 0).any()):
                        self.nodes[name] = _columns(record, order, node.width)
        # The rest lies inside the modules, and is judged by their outputs.
        self.unknown = []

    def _readers_of(self, weights: list[str], operation: str, layer: int | None) -> list[Node]:
        """The nodes that an operation makes with a weight. A weight that layers share serves them in turn."""
        nodes = [
            node
            for name in weights
            for node in self._by_weight.get(name, ())
            if type(node.operation) is _MAKERS.get(operation)
            and node.name not in self._made
            and (layer is None or node.layer in (layer, None))
        ]
        return [node for node in nodes if node.layer == nodes[0].layer]

    def _other_term(self, node: Node, known: dict[str, Record]) -> None:
        """Where a sum and one of its terms are known, so is the other."""
        record = known.get(node.name)
        if not isinstance(node.operation, Add) or record is None or record.attributes.get("op") != "ADD":
            return
        terms = self._sources[id(record)]
        for (name, other), (term, rest) in (
            (a, b) for a in (node.inputs, node.inputs[::-1]) for b in (terms, terms[::-1])
        ):
            if rest and other not in known and name in known and self._origin(term) is self._origin(known[name]):
                known[other] = rest

    def _origin(self, record: Record | None) -> Record | None:
        while (
            record and record.attributes.get("op") in COPIES and (source := next(iter(self._sources[id(record)]), None))
        ):
            record = source
        return record


def _columns(record: Record, columns: Array, width: int) -> Record:
    """With the columns in the node's order. Printed rows are cut, and hold only their first ones."""
    whole = record.shape[-1] if record.shape[-1] > columns.max() else width
    if record.size % whole or (len(columns) == whole and (np.diff(columns) == 1).all()):
        return record
    if len(columns) < width:  # a norm's weight serves each head in turn
        return record
    shape = (record.size // whole, len(columns))
    return replace(record, shape=shape, load=lambda: record.load().reshape(-1, whole)[:, columns])
