"""Reads from a trace how its sequences were laid out in the engine's tensors."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerdiff.dialects.torch_modules import node_of
from layerdiff.errors import InputError
from layerdiff.graph.batch import PADDING
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.trace.ranks import rank_of
from layerdiff.trace.trace import Record, Trace

_INPUTS = {
    "steps": re.compile(r"steps"),
    "sequence": re.compile(r"sequences?|seq(?:uence)?_ids?"),
    "mask": re.compile(r"(?:.*[._])?(?:attention|attn)_mask"),
    "positions": re.compile(r"(?:.*[._])?(?:position_ids|(?<!embed_)positions)"),  # embed_positions is a module
}


def input_kind(record: Record) -> str | None:
    """What a record says of the batch, unless it is a value of the model."""
    if record.name == "tokens" or node_of(record.name) == "tokens":
        return "tokens"
    return next((kind for kind, name in _INPUTS.items() if name.fullmatch(record.name)), None)


@dataclass(frozen=True, eq=False)
class Layout:
    """Each array has a value for each slot: a token of some sequence, or padding."""

    tokens: Array
    calls: Array
    lanes: Array
    """The row of the batch. Packed sequences share one."""
    owners: Array
    """The sequence, or PADDING."""
    positions: Array | None = None
    """Those that the engine says it used."""
    stated: bool = False
    """Whether the trace itself tells the owners."""
    apart: frozenset[str] = frozenset()
    """The names that were recorded for each sequence by itself."""

    @cached_property
    def sequences(self) -> list[int]:
        return sorted(set(self.owners.tolist()) - {PADDING})

    @cached_property
    def columns(self) -> Array:
        """Each slot's place in its lane."""
        columns = np.empty(len(self.lanes), np.intp)
        for lane in np.unique(self.lanes):
            slots = self.in_order(self.lanes == lane)
            columns[slots] = np.arange(len(slots))
        return columns

    def in_order(self, chosen: Array) -> Array:
        """The slots of a mask, as they were run."""
        slots = np.flatnonzero(chosen)
        return slots[np.argsort(self.calls[slots], kind="stable")]

    def run(self, slots: Array) -> Run:
        return Run(self.tokens[slots], np.unique(self.calls[slots], return_inverse=True)[1])

    def grid(self, call: int | None) -> Array:
        """`[batch, tokens]`: the slots of a call, or of the whole run, as the engine's tensors hold them."""
        slots = np.argsort(self.lanes, kind="stable") if call is None else np.flatnonzero(self.calls == call)
        lengths = np.unique(self.lanes[slots], return_counts=True)[1]
        return slots.reshape(len(lengths), -1) if len(set(lengths.tolist())) == 1 else slots[None]


def read_layout(trace: Trace) -> Layout | None:
    """None where there can be no batch. Owners that the trace does not state are the rows of the batch."""
    inputs: dict[str, list[Record]] = {}
    for record in trace.records:
        kind = input_kind(record)
        # Dumps of modules hold the same input under many names, and masks that are ready for the kernel.
        if kind and len(record.shape) <= 2 and inputs.setdefault(kind, [record])[0].name == record.name:
            inputs[kind] += [record] * (inputs[kind][0] is not record)
    apart = frozenset(record.name for record in trace.records if record.sequence)
    is_batch = any(sum(size > 1 for size in record.shape) > 1 for record in inputs.get("tokens", ()))
    if not (is_batch or len({record.sequence for record in trace.records}) > 1 or inputs.keys() - {"tokens", "steps"}):
        return None
    if not (trace.calls or "tokens" in inputs):
        if apart or "sequence" in inputs:
            raise InputError(f"{trace.origin} holds several sequences but no `tokens`. Store the ids of all of them.")
        return None
    layout = _read_tokens(trace, inputs.get("tokens", []), apart)
    if "steps" in inputs:
        layout = replace(layout, calls=_per_slot(trace, inputs["steps"], layout, layout.calls))
    if "positions" in inputs:
        layout = replace(layout, positions=_per_slot(trace, inputs["positions"], layout, layout.columns))
    if "sequence" in inputs:
        owners = _per_slot(trace, inputs["sequence"], layout, layout.owners).clip(PADDING)
        layout = replace(layout, owners=owners, lanes=_following(layout, owners), stated=True)
    elif apart and not layout.stated:
        layout = _from_records(trace, layout)
    if "mask" in inputs:
        mask = _per_slot(trace, inputs["mask"], layout, np.ones_like(layout.owners))
        hidden = mask < 0 if mask.min() < 0 else mask == 0  # it may be the kind that is added to the scores
        layout = replace(layout, owners=np.where(hidden, PADDING, layout.owners), stated=True)
    return replace(layout, owners=np.where(layout.tokens < 0, PADDING, layout.owners))


def name_inputs(trace: Trace) -> Trace:
    """Without `tokens`, integers `[batch, tokens]` are told by their values to be ids, a mask or positions."""
    if trace.calls or any(input_kind(record) == "tokens" for record in trace.records):
        return trace
    firsts = {record.name: record for record in reversed(trace.records) if "float" not in record.type}
    shapes = {record.shape for record in firsts.values() if len(record.shape) == 2 and min(record.shape) > 1}
    kinds: dict[str, str] = {}
    for name, record in firsts.items() if len(shapes) == 1 else ():
        if input_kind(record) or record.shape not in (*shapes, *(shape[1:] for shape in shapes)):
            continue
        values = record.load().astype(np.int64)
        steps = np.diff(values)
        if values.ndim == 1:
            kinds |= {name: "steps"} if np.isin(steps, (0, 1)).all() and not steps.all() else {}
        elif np.isin(values, (0, 1)).all():
            kinds[name] = "attention_mask"
        else:
            kinds[name] = "position_ids" if (np.abs(steps) <= 1).mean() > 0.8 and (steps == 1).any() else "tokens"
    if "tokens" not in kinds.values() or len(set(kinds.values())) < len(kinds):
        return trace
    return replace(trace, records=[replace(each, name=kinds.get(each.name, each.name)) for each in trace.records])


def with_calls(records: list[Record]) -> list[Record]:
    """Of several records of one name and sequence that have no call, the nth is of call n."""
    keys = [(record.name, record.sequence, rank_of(record)) for record in records]
    counts, seen = Counter(keys), Counter[tuple[str, int, int]]()
    numbered = []
    for record, key in zip(records, keys, strict=True):
        numbered.append(replace(record, call=seen[key]) if record.call is None and counts[key] > 1 else record)
        seen[key] += 1
    return numbered


def _numbers(trace: Trace, record: Record) -> Array:
    values = np.nan_to_num(record.load().astype(np.float64), nan=0.5).clip(-(2**31), 2**31)
    if (values != np.rint(values)).any() or not values.size:
        raise InputError(f"{trace.origin}: `{record.name}` must hold whole numbers. Store them as integers.")
    return np.atleast_2d(values.astype(np.int64))


def _read_tokens(trace: Trace, records: list[Record], apart: frozenset[str]) -> Layout:
    parts = {(call, 0): np.array([ids], np.int64) for call, ids in enumerate(trace.calls) if ids}
    stated = bool(records) and records[0].name in apart
    parts = {} if stated else parts
    parts |= {(each.call or 0, each.sequence): _numbers(trace, each) for each in with_calls(records)[::-1]}
    if not parts:
        raise InputError(f"{trace.origin} does not say which tokens the engine ran. Store them as `tokens`.")
    batch = len(parts[min(parts)])
    tokens, calls, lanes = [], [], []
    for (call, sequence), ids in sorted(parts.items()):
        ids = ids.reshape(batch, 1) if ids.size == batch and not stated else ids  # a decode step's ids may be flat
        tokens.append(ids.reshape(-1))
        calls.append(np.full(ids.size, call))
        lanes.append(np.full(ids.size, sequence) if stated else np.repeat(np.arange(len(ids)), ids.shape[1]))
    rows = np.concatenate(lanes)
    names = frozenset(record.name for record in trace.records) if stated else apart
    return Layout(np.concatenate(tokens), np.concatenate(calls), rows, rows, stated=stated, apart=names)


def _per_slot(trace: Trace, records: list[Record], layout: Layout, default: Array) -> Array:
    """An input that has a value for each token of its call, or for each token so far."""
    result = default.copy()
    for record in with_calls(records):
        grid = layout.grid(record.call)
        if record.name in layout.apart:
            grid = grid[layout.owners[grid] == record.sequence][None]
        # Beside one row of tokens, a table is a causal mask or an embedding, and says nothing of a batch.
        if not grid.size or (len(grid) == 1 and len(record.shape) == 2 and min(record.shape) > 1):
            continue
        values = _numbers(trace, record)
        if values.size == grid.size:
            result[grid] = values.reshape(grid.shape)
        elif len(values) in (1, len(grid)) and values.shape[1] >= grid.shape[1]:
            columns = layout.columns[grid]
            columns = columns - max(int(columns.max()) + 1 - values.shape[1], 0)
            result[grid] = np.take_along_axis(np.broadcast_to(values, (len(grid), values.shape[1])), columns, 1)
        else:
            raise InputError(
                f"{trace.origin}: `{record.name}` has the shape {list(record.shape)}, and the tokens "
                f"{list(grid.shape)}. Give it one value for each token, padding included."
            )
    return result


def _following(layout: Layout, owners: Array) -> Array:
    """Lanes that follow their sequence where it moves to another row of the batch."""
    if not layout.lanes.any():
        return layout.lanes
    lanes = layout.lanes.copy()
    for call in np.unique(layout.calls).tolist():
        for row in layout.grid(call):
            lanes[row] = owners[row].max() if owners[row].max() != PADDING else -1 - layout.lanes[row[0]]
    return lanes


def _from_records(trace: Trace, layout: Layout) -> Layout:
    """A call's tokens belong to the sequences of its records, in their order, each with as many as it has positions."""
    counts: dict[int | None, dict[int, int]] = {}
    for record in trace.records:
        if not record.name.startswith("weights.") and not input_kind(record):
            of_call = counts.setdefault(record.call, {})
            of_call[record.sequence] = max(of_call.get(record.sequence, 0), len(record.positions or ()))
    owners = np.full(len(layout.tokens), PADDING)
    for call, of_call in counts.items():
        slots = layout.grid(call).reshape(-1)
        if len(of_call) > 1 and sum(of_call.values()) != len(slots):
            raise InputError(
                f"{trace.origin} does not say which of its tokens belong to which sequence. "
                "Record `sequence`, with one number for each token."
            )
        owners[slots] = np.repeat(list(of_call), list(of_call.values()) if len(of_call) > 1 else len(slots))
    names = frozenset(record.name for record in trace.records)
    return replace(layout, owners=owners, lanes=owners, stated=True, apart=names)
