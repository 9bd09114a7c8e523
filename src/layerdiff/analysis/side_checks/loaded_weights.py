"""Compares weights as the engine loaded them with the model file."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from layerdiff.analysis.audit.findings import file_finding
from layerdiff.analysis.audit.tensor_causes import describe_damage, explain_tensor
from layerdiff.analysis.audit.tensors import compare_tensor
from layerdiff.analysis.binding import Binding
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.finding import Cause, Finding
from layerdiff.graph.node import Node
from layerdiff.graph.operations import Norm
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.report.text import shortened
from layerdiff.trace.trace import Record
from layerdiff.weights.tensor import StoredTensor

PREFIX = "weights."

_FIRST_VALUES = 256
_ROTATED = ("q", "k", "q_norm", "k_norm")


def check_weights(records: Mapping[str, Record], binding: Binding, model: Model, result: SideResult) -> None:
    if not records:
        return
    readers = defaultdict(list)
    for node in model.graph:
        for weight in node.operation.weights().values():
            readers[weight.name].append(node)
    defects: dict[object, list[tuple[str, Finding]]] = defaultdict(list)
    unknown, compared = [], []
    for label, record in records.items():
        name = label.removeprefix(PREFIX)
        stored = model.store.tensors.get(name)
        if stored is None or not record.size or "float" not in record.type:
            unknown.append(name)
            continue
        compared.append(name)
        if finding := _judge(record, stored, readers[name], model):
            cause = next(iter(finding.causes), None)
            defects[cause and (cause.id, f"{cause.params.get('factor', 0):.2g}")].append((name, finding))
    result.checked += len(compared)
    if unknown:
        result.gaps.append(f"Weights that the model file does not name, or not as floats: {shortened(unknown, 3)}.")
    rotated = {name for name in compared if any(node.role in _ROTATED for node in readers[name])}
    for group in defects.values():
        names, first = [name for name, _ in group], group[0][1]
        if first.causes and first.causes[0].kind == "rope_pairing" and set(names) == rotated:
            result.notes.append("The engine reorders the rows of Q and K, which is right if its RoPE pairs to suit.")
            continue
        nodes = [node.name for name in names for node in readers[name] if node.name in binding.observed]
        title = first.title + (f"; likewise {shortened(names[1:], 2)}" if names[1:] else "")
        causes = [replace(cause, params=cause.params | {"tensors": names}) for cause in first.causes]
        place = file_finding(title, None, sorted(nodes, key=model.graph.order.__getitem__), model.graph.layers)
        result.findings.append(replace(first, title=title, nodes=place.nodes, scope=place.scope, causes=causes))


def _judge(record: Record, stored: StoredTensor, readers: list[Node], model: Model) -> Finding | None:
    actual, size = record.load(), math.prod(stored.shape)
    if record.size > size:
        return Finding(f"As loaded, {stored.name} has {record.size:,} values, where the file has {size:,}")
    types = [record.type]
    # If it declares the other layout, that is a choice. A slip would show in the operation that reads it.
    turned_round = len(stored.shape) == 2 and record.shape == stored.shape[::-1] != stored.shape
    if turned_round and compare_tensor(actual.T, stored.read(), types, record.step).agrees:
        return None
    actual = actual.reshape(stored.shape if record.size == size else -1)
    comparison = compare_tensor(actual, _first_values(stored, record.size), types, record.step)
    if comparison.agrees:
        return None
    # A loader may fold in the 1 of 1 + weight. If the norm then adds it again, that shows in the norm.
    for offset in {node.operation.offset for node in readers if isinstance(node.operation, Norm)} - {0}:
        if compare_tensor(actual, stored.read() + np.float32(offset), types, record.step).agrees:
            return None

    def others() -> Iterator[tuple[str, Array]]:
        start = actual.reshape(-1)[:_FIRST_VALUES]
        for other in model.store.tensors.values():
            if other is not stored and math.prod(other.shape) >= record.size:
                first = _first_values(other, len(start))
                if compare_tensor(start, first, types, record.step).agrees:
                    yield other.name, other.read()

    turned = next((node for node in readers if node.role in _ROTATED), None)
    cause: Cause | None = explain_tensor(
        actual,
        stored.read(),
        types,
        record.step,
        is_bias=stored.name.endswith("bias"),
        rotary_head_size=turned.width // turned.heads if turned and model.graph.sibling(turned, "q_rope") else 0,
        others=others,
    )
    return Finding(
        f"As loaded, {stored.name} {cause.engine_does if cause else 'differs from the model file'}",
        causes=[replace(cause, model_needs="the file's values", fix="correct the engine's loader")] if cause else [],
        error=comparison.error,
        noise=comparison.noise,
        shape=describe_damage(actual, comparison),
    )


def _first_values(stored: StoredTensor, count: int) -> Array:
    """Enough leading rows to hold `count` values."""
    return stored.read(0, -(-count // math.prod(stored.shape[1:])))
