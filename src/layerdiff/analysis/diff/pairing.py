"""Lines up the tensors of two traces, and the rows of each pair."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.analysis.diff.side import Side
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.trace.node_names import INPUT_NAMES, execution_key, node_role
from layerdiff.trace.rows import row_choices
from layerdiff.trace.trace import Record

Reader = Callable[[int, int], Array]
Records = Sequence[Record]

_MASKED_BELOW = -5000.0


@dataclass(frozen=True)
class Aligned:
    """Two tensors of one shape, each as a reader of ranges of its flat values."""

    first: Reader
    second: Reader
    shape: tuple[int, ...]
    width: int
    positions: Array | None = None
    """Of each row, where rows were lined up by token."""
    partial: bool = False
    """One side has more rows or columns."""

    @classmethod
    def of(cls, first: Array, second: Array, positions: Array | None = None, partial: bool = False) -> "Aligned":
        flats = first.reshape(-1), second.reshape(-1)
        readers = (lambda start, stop: flats[0][start:stop]), (lambda start, stop: flats[1][start:stop])
        return cls(*readers, first.shape, first.shape[-1], positions, partial)


def shared_names(first: Side, second: Side) -> list[str]:
    """In order of execution: by the names of nodes if all are, or else as recorded."""
    leader, other = (second, first) if second.trace.ordered and not first.trace.ordered else (first, second)
    names = [name for name in leader.records if name in other.records and name not in INPUT_NAMES]
    names = [name for name in names if leader.records[name][0].size or other.records[name][0].size]
    nodes = {name: key for name in names if (key := execution_key(name))}
    if leader.trace.ordered and any(name not in nodes and not name.startswith("weights.") for name in names):
        return names
    weights = [name for name in names if name.startswith("weights.")]
    return list(dict.fromkeys([*weights, *sorted(nodes, key=nodes.__getitem__), *names]))


def align(name: str, first: Side, second: Side) -> Aligned | None:
    """None where the shapes cannot be those of one tensor."""
    role, runs = node_role(name), (first.run or second.run, second.run or first.run)
    own, others = first.records[name], second.records[name]
    options = [(each, others) for each in _placings(own, others, runs[0], role)]
    options += [(own, each) for each in _placings(others, own, runs[1], role)]
    found = [aligned for each in options or [(own, others)] if (aligned := _align(each, runs, role))]
    return min(found, key=_distance) if len(found) > 1 else next(iter(found), None)


def _placings(printed: Records, others: Records, run: Run | None, role: str) -> list[Records]:
    """Beside rows of known tokens, the nth printed row may be of token n, or the last or the first of call n."""
    if not _are_lone_rows(printed) or _are_lone_rows(others) or role == "logits":
        return []
    run = run or Run.from_calls([[0] * _row_counts(each, role, 0)[0] for each in others if each.size] or [[0]])
    schemes = [np.arange(len(printed))]
    if len(printed) <= len(run.call_rows):
        schemes += [run.last_rows, np.unique(run.call_start)]
    elif len(printed) != len(run):  # it went on to generate
        schemes += [np.concatenate([run.last_rows, len(run) + schemes[0]])]
    return [
        [replace(record, positions=(row,)) for record, row in zip(printed, rows.tolist(), strict=False)]
        for rows in schemes
    ]


def _are_lone_rows(records: Records) -> bool:
    return all(each.step and each.attributes.get("cut") and not each.positions for each in records)


def _distance(aligned: Aligned) -> float:
    size = math.prod(aligned.shape)
    first, second = aligned.first(0, size), aligned.second(0, size)
    return float(np.nan_to_num(np.linalg.norm(first - second) / (np.linalg.norm(second) + 1e-30), nan=np.inf))


def _align(records: tuple[Records, Records], runs: tuple[Run | None, Run | None], role: str) -> Aligned | None:
    one, other = records[0][0], records[1][0]
    whole = len(records[0]) == len(records[1]) == 1 and one.positions == other.positions and role != "scores"
    if whole and _same_layout(one, other):
        shape = max(one.shape, other.shape, key=len)
        return Aligned(one.ranges(), other.ranges(), shape, _width(_squeezed(shape), role))
    widths = [_squeezed(each.shape) for each in (one, other)]
    hint = max((_width(shape, role) for shape in widths if len(shape) > 1), default=0)
    tables = [_table(each, run, role, hint) for each, run in zip(records, runs, strict=True)]
    if tables[0] is None or tables[1] is None:
        return None
    (rows, values, sure), (other_rows, other_values, other_sure) = tables[0], tables[1]
    cut = role in ("logits", "scores", "probs") or any(each.attributes.get("cut") for each in (one, other))
    if values.shape[1:] != other_values.shape[1:] and not (cut and values.shape[1:-1] == other_values.shape[1:-1]):
        return None
    # Rows that were merely counted start at position 0 only if nothing says otherwise.
    placed = (sure and other_sure) or (runs[0] is None and (sure or other_sure))
    if len(rows) != len(other_rows) and not placed:
        if role != "logits" or min(len(rows), len(other_rows)) > 1:
            return None
        rows, other_rows = rows - rows[-1], other_rows - other_rows[-1]  # most engines keep only the last logits
    common, here, there = np.intersect1d(rows, other_rows, return_indices=True)
    columns = min(values.shape[-1], other_values.shape[-1])
    if not len(common) or not columns:
        return None
    partial = len(common) < max(len(rows), len(other_rows)) or (values.ndim == 2 and values.shape != other_values.shape)
    pair = [values[here, ..., :columns], other_values[there, ..., :columns]]
    if role == "scores":  # engines leave anything in the scores that are masked
        hidden = (np.arange(columns) > common[:, None, None]) | (np.fmin(*pair) < _MASKED_BELOW)
        pair = [np.where(hidden, np.float32(0), each) for each in pair]
    return Aligned.of(pair[0].reshape(len(common), -1), pair[1].reshape(len(common), -1), common, partial)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1] or [1]


def _width(shape: list[int], role: str) -> int:
    """A row is one token's values, where the name tells that tokens come first."""
    return int(np.prod(shape[1:])) if len(shape) == 3 and role not in ("", "scores", "probs") else shape[-1]


def _same_layout(first: Record, second: Record) -> bool:
    """Whether the shapes differ only by axes of one, or by splitting the last axis."""
    short, long = sorted((_squeezed(first.shape), _squeezed(second.shape)), key=len)
    unordered = any(each.attributes.get("sizes_in_either_order") for each in (first, second))
    return first.size == second.size and (unordered or short[:-1] == long[: len(short) - 1])


def _table(records: Records, run: Run | None, role: str, hint: int) -> tuple[Array, Array, bool] | None:
    """Positions, values `[rows, width]` or `[rows, heads, keys]`, and whether the positions are more than a count."""
    positions: list[Array] = []
    parts, sure = [], True
    for index, record in enumerate(records):
        if not record.size:
            return None
        choices = row_choices(record, index, len(records), run) if run else []
        choices = [np.array(record.positions)] if record.positions else choices
        if record.step and not record.positions and role != "logits":  # printed once for each token, from the first
            choices = [np.array([index])]
        counts = _row_counts(record, role, hint)
        rows = next((rows for rows in choices if len(rows) in counts), None)
        if rows is None:
            rows, sure = np.arange(counts[0]) + sum(map(len, positions)), False
        positions.append(rows)
        parts.append(_by_row(record, len(rows), role))
    if role in ("scores", "probs"):  # each call sees more keys than the one before
        keys = max(part.shape[-1] for part in parts)
        parts = [np.pad(part, ((0, 0), (0, 0), (0, keys - part.shape[-1]))) for part in parts]
    if len({part.shape[1:] for part in parts}) > 1:
        return np.arange(1), np.concatenate([part.reshape(-1) for part in parts])[None], False
    return np.concatenate(positions), parts[0] if len(parts) == 1 else np.concatenate(parts), sure


def _row_counts(record: Record, role: str, hint: int) -> list[int]:
    """How many tokens the record may hold, the most likely first."""
    shape = _squeezed(record.shape)
    if role in ("scores", "probs") and len(record.shape) > 2:
        return [record.shape[-2]]
    if role == "next_token":
        return [record.size]
    if len(shape) == 1:
        return [record.size // hint] if hint and record.size % hint == 0 else [1]
    by_head = role in ("q", "k", "v", "attn") or role[:2] in ("q_", "k_", "v_")
    return [*shape[: len(shape) - 1], *([1] if by_head else [])] if role else shape[:1]


def _by_row(record: Record, count: int, role: str) -> Array:
    values, shape = record.load(), _squeezed(record.shape)
    if role in ("scores", "probs"):
        keys = record.size // count if len(record.shape) < 3 else record.shape[-1]
        return values.reshape(-1, count, keys).swapaxes(0, 1)
    if len(shape) == 3 and shape[0] != count == shape[1]:
        values = values.reshape(shape).swapaxes(0, 1)
    return values.reshape(count, -1)
