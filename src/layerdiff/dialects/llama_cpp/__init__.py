"""llama.cpp's tensors as nodes. It needs each record's `op` and `sources`, and shapes with the slowest axis first."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import numpy as np

from layerdiff.dialects.llama_cpp.long_rope import long_context
from layerdiff.dialects.llama_cpp.nodes import CallReader
from layerdiff.dialects.llama_cpp.rounding import CACHE_FORMATS, precision_of, rotate
from layerdiff.dialects.llama_cpp.traced_nodes import TracedReader
from layerdiff.dialects.translation import Translation, split_columns
from layerdiff.dialects.uncaptured import UNCAPTURED_LOGITS, is_uncaptured, notes_on_uncaptured
from layerdiff.graph.node import Graph, Node
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.trace.node_names import execution_key
from layerdiff.trace.trace import Named, Record, Trace

_SMALLEST_ROTATION = 64
_GGML_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def translate(trace: Trace, model: Model) -> Translation:
    captured = [record for record in trace.records if record.name != UNCAPTURED_LOGITS]
    records: list[tuple[str, Record]] = []
    rotations: dict[str, int] = {}
    for _, group in groupby(captured, lambda record: record.call):
        reader = TracedReader(model.graph, model.traced.file_rows) if model.traced else CallReader(model.graph)
        for record in group:
            reader.read(record)
        if record is captured[-1]:
            reader.drop_unfinished()
        if isinstance(reader, TracedReader):
            reader.finish()
        rotations |= reader.rotations
        for name, record in _with_gates(reader.nodes, model.graph).items():
            converted = _converted(record, model.graph[name], reader)
            records.append((name, _placed(converted, trace)) if converted else (record.name, record))
        records += [(record.name, record) for record in reader.unknown]

    # A printed tensor is cut, so its width is not that of the rotation.
    rotation = max(_SMALLEST_ROTATION, *rotations.values()) if rotations else 0
    operations = {str(record.attributes.get("op")) for record in captured}
    cache_types = [_cache_type(captured, part, part in rotations) for part in "kv"]
    device = trace.metadata.get("device")
    precision = precision_of(operations, cache_types, rotation, device is not None)
    attention = "with" if "FLASH_ATTN_EXT" in operations else "without"
    notes = [f"llama.cpp ran on {device or 'the CPU'}, {attention} flash attention."] if captured else []
    changes = long_context(trace, records, model)
    if changes:
        notes.append("llama.cpp uses LongRoPE's long factors at every position, because its context is long.")
    if is_uncaptured(trace):
        logits = [("logits", _placed(record, trace)) for record in trace.records if record.name == UNCAPTURED_LOGITS]
        return Translation(logits, precision, changes=changes)
    return Translation(records, precision, [*notes, *notes_on_uncaptured(trace)], changes)


class _AnyGraph(Graph):
    def __contains__(self, name: str) -> bool:
        # It takes the model to undo the scale of scores and the layout of the cache.
        return execution_key(name) is not None and not name.endswith(("scores", "_cache"))


def name_records(trace: Trace) -> Named:
    named: Named = []
    for _, records in groupby(trace.records, lambda record: record.call):
        reader = CallReader(_AnyGraph(()))
        for record in records:
            reader.read(record)
        for name, record in reader.nodes.items():
            if not name.endswith("probs"):
                named.append((name, _placed(record, trace) if len(record.shape) == 2 else record))
            elif not record.step:
                named.append((name, record))
    return named


def _with_gates(nodes: dict[str, Record], graph: Graph) -> dict[str, Record]:
    """Split the result of a weight that holds both the gate and the up projection."""
    result = dict(nodes)
    for name, record in nodes.items():
        up = graph[name]
        gate = graph.sibling(up, "ffn_gate")
        if up.role == "ffn_up" and gate and gate.name not in nodes and up.operation.weights()["weight"].first:
            del result[name]
            if record.step:  # a printed row shows only its start
                result[gate.name] = record
            else:
                result |= zip((gate.name, name), split_columns(record, [gate.width, up.width]), strict=False)
    return result


def _converted(record: Record, node: Node, reader: CallReader) -> Record | None:
    """The record as the node defines it: `[rows, width]` or `[heads, queries, keys]`. None if it cannot be."""
    if node.role == "experts":
        return record
    if node.role == "expert_weights":  # `[rows, chosen]`, as the ids are
        ids = reader.nodes.get(f"layers.{node.layer}.experts")
        return _viewed(record, ids.shape, np.asarray) if ids and ids.size == record.size and not record.step else None
    if record.step:  # printed, with each axis cut: only the start of the first head is the start of a row
        if not node.width:
            return None
        rows = record.shape[0] if len(record.shape) > 1 else 1
        shape = (rows, record.shape[-1])
        return _viewed(record, shape, lambda values: values.reshape(rows, -1)[:, : shape[1]])
    size = math.prod(record.shape)
    if not node.width:
        # llama.cpp scales the scores inside its softmax.
        softmax = reader.nodes.get(f"layers.{node.layer}.probs")
        scale = 1.0 if node.role == "probs" else softmax and softmax.attributes.get("scale")
        keys = record.shape[-1]
        if scale is None or size % (node.heads * keys):
            return None
        return _viewed(record, (node.heads, size // node.heads // keys, keys), lambda values: values * scale)
    if size % node.width:
        return record
    rotation = reader.rotations.get(node.role[0]) if node.role.endswith("_cache") else None
    shape = (size // node.width, node.width)
    return _viewed(record, shape, lambda values: rotate(values, rotation) if rotation else values)


def _viewed(record: Record, shape: tuple[int, ...], view: Callable[[Array], Array]) -> Record:
    return replace(record, shape=shape, load=lambda: view(record.load()).reshape(shape))


def _placed(record: Record, trace: Trace) -> Record:
    """The last layer keeps only the rows whose logits are wanted, and those end the call."""
    if record.positions is not None or record.call is None or not 0 <= record.call < len(trace.calls):
        return record
    rows = record.shape[-2] if len(record.shape) > 1 else 1
    if rows >= len(trace.calls[record.call]):
        return record
    stop = sum(map(len, trace.calls[: record.call + 1]))
    return replace(record, positions=tuple(range(stop - rows, stop)))


def _cache_type(records: list[Record], part: str, rotated: bool) -> str:
    named = (record for record in records if f"cache_{part}_l" in record.name)
    types = (record.attributes.get("cache_type", _GGML_TYPES.get(record.type)) for record in named)
    found = next((str(each) for each in types if each in CACHE_FORMATS), "f16")
    # Printed text has no values of a quantised cache, but only such a cache is rotated.
    return "q8_0" if rotated and found in _GGML_TYPES.values() else found
