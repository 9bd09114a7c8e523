"""Engines hold the ids and the weights of each token's chosen experts. The nodes have a column for every expert."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from layerdiff.graph.experts import Choose
from layerdiff.graph.node import Graph
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Named, Record


def spread_over_experts(records: Named, graph: Graph) -> Named:
    """The records, with `experts` and `expert_weights` in the layout of their nodes."""
    by_name: dict[str, list[int]] = defaultdict(list)
    for index, (name, _) in enumerate(records):
        by_name[name].append(index)
    result = list(records)
    for node in graph:
        if not isinstance(node.operation, Choose):
            continue
        count, lists = node.operation.count, {}
        for turn, index in enumerate(by_name[node.name]):
            record = records[index][1]
            if not _is_mask(record, node.width):
                chosen = _chosen_per_row(record, count)
                lists[_moment(record, turn)] = record, chosen
                result[index] = _spread(node.name, record, record, chosen, node.width)
        name = f"layers.{node.layer}.expert_weights"
        for turn, index in enumerate(by_name[name]):
            record = records[index][1]
            ids, chosen = lists.get(_moment(record, turn), (None, 0))
            if ids and ids.size == record.size:
                result[index] = _spread(name, record, ids, chosen, node.width)
            elif record.shape[-1:] != (node.width,):
                result[index] = _left_out(record, "without the ids of its experts")
    return result


def _moment(record: Record, turn: int) -> tuple[object, ...]:
    """Equal for the ids and the weights of the same tokens. `turn` counts the records of its name."""
    return record.sequence, turn if record.call is None else record.call, record.positions


def _is_mask(record: Record, experts: int) -> bool:
    """Ids are as wide as a mask where every expert is chosen, but then they are all different."""
    if record.shape[-1:] != (experts,):
        return False
    return not (np.sort(record.load(), axis=-1) == np.arange(experts)).all()


def _chosen_per_row(ids: Record, count: int) -> int:
    """By the shape, since an engine may choose too few or too many. 0 where a row may have been cut."""
    chosen = ids.shape[-1] if len(ids.shape) > 1 or (ids.shape and count > 1) else 1
    return 0 if chosen < count and (ids.step or ids.attributes.get("cut")) else chosen


def _spread(name: str, record: Record, ids: Record, chosen: int, experts: int) -> tuple[str, Record]:
    if not chosen:
        return _left_out(record, "with cut rows")

    def load() -> Array:
        marks = ids.load().reshape(-1, chosen, 1) == np.arange(experts)
        values = 1 if record is ids else record.load().reshape(-1, chosen, 1)
        dense: Array = np.where(marks, values, 0).sum(axis=1, dtype=np.float32)
        return dense

    shape = (record.size // chosen, experts)
    if record is ids:
        return name, replace(record, type="float32", shape=shape, load=load, step=0.0)
    return name, replace(record, shape=shape, load=load)


def _left_out(record: Record, reason: str) -> tuple[str, Record]:
    name = f"{record.name} ({reason})"
    return name, replace(record, name=name)
