"""Chooses, from a graph's structure alone, the few of its values that may be nodes, and makes them outputs."""

from collections import defaultdict

import onnx

_PRODUCTS = {"MatMul", "Gemm", "FusedMatMul", "FusedGemm"}
_NORMS = {"LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"}
_ATTENTION = {"Attention", "MultiHeadAttention", "GroupQueryAttention"}
# For the operations that add before they normalise, the output that holds the sum.
_SUM_OUTPUT = {"SkipLayerNormalization": 3, "SkipSimplifiedLayerNormalization": 3, "EmbedLayerNormalization": 2}
_COPIES = {"Cast", "CastLike", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def expose_values(graph: onnx.GraphProto, tokens_input: str) -> list[str]:
    """The names of the new outputs, in order of execution."""
    flow = _Flow(graph, tokens_input)
    taken = {flow.original(output.name) for output in graph.output}
    names = []
    for name in (name for node in graph.node for name in flow.taps(node)):
        if flow.original(name) not in taken:
            taken.add(flow.original(name))
            names.append(name)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return names


class _Flow:
    """Which values depend on the tokens themselves. Masks, positions and tables depend only on their number."""

    def __init__(self, graph: onnx.GraphProto, tokens_input: str) -> None:
        self._ids, self._live = {tokens_input}, {tokens_input}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._vectors = {each.name for each in graph.initializer if len(each.dims) == 1 and each.dims[0] > 1}
        self._copied: dict[str, str] = {}
        for node in graph.node:
            if node.op_type in ("Shape", "Size") or not (sources := self._live_inputs(node)):
                continue
            if node.op_type in _SUM_OUTPUT:  # the last one's sum is not read, and so not written
                index = _SUM_OUTPUT[node.op_type]
                node.output.extend([""] * (index + 1 - len(node.output)))
                node.output[index] = node.output[index] or f"{node.output[0]}_sum"
            self._live.update(filter(None, node.output))
            for name in sources:
                self._readers[name].append(node)
            if node.op_type in _COPIES:
                self._copied[node.output[0]] = self.original(node.input[0])
                self._ids.update(node.output[: node.input[0] in self._ids])
        products = [node for node in graph.node if node.op_type in _PRODUCTS and self._live_inputs(node)]
        self._head = products[-1].output[0] if products else ""

    def original(self, name: str) -> str:
        return self._copied.get(name, name)

    def taps(self, node: onnx.NodeProto) -> list[str]:
        kind, sources = node.op_type, self._live_inputs(node)
        if not sources:
            return []
        result = node.output[0]
        if kind in _SUM_OUTPUT:
            return [node.output[_SUM_OUTPUT[kind]], result]
        if kind == "Gather" and node.input[1] in self._ids:
            return [self._finished(result, {"Add", "Mul"})]
        if kind in _PRODUCTS and len(sources) == 1:  # the other side is a weight
            return sources if result == self._head else [*sources, self._finished(result, {"Add"})]
        if kind == "Mul" and not self._vectors.isdisjoint(node.input):  # a norm's weight
            return [self._finished(result, {"Add"})]
        if kind == "Softmax":
            return [*sources, result]
        # Sums of two such values are the residual stream and the end of RoPE.
        whole = kind in (*_NORMS, *_ATTENTION, "RotaryEmbedding") or (kind == "Add" and len(set(sources)) == 2)
        return [result] if whole else []

    def _live_inputs(self, node: onnx.NodeProto) -> list[str]:
        inputs = node.input[:1] if node.op_type == "CastLike" else node.input
        return [name for name in inputs if name in self._live]

    def _finished(self, name: str, kinds: set[str]) -> str:
        """The value after the bias, scale or position embedding that is all that happens to it next."""
        while len(self._readers[name]) == 1:
            (reader,) = self._readers[name]
            if reader.op_type not in kinds or len(self._live_inputs(reader)) > 1:
                break
            name = reader.output[0]
        return name
