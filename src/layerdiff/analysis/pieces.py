"""Joins the records of one node into an observation, where their shapes are among the usual ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layerdiff.analysis.observation import Observation
from layerdiff.graph.attention import Softmax
from layerdiff.graph.node import Node
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.trace.rows import row_choices
from layerdiff.trace.trace import Record


@dataclass(frozen=True)
class _Piece:
    rows: Array
    columns: int
    read: Callable[[Array], Array]
    """Gives `[indices, at least the columns]`, for ascending indices into `rows`."""


class Misfit(Exception):
    """A record whose shape its node cannot have."""


def observe(model: Model, node: Node, records: list[Record], run: Run) -> Observation:
    if not all("float" in record.type for record in records):
        raise Misfit(f"it has type {records[0].type}")
    pieces = []
    for index, record in enumerate(records):
        choices = row_choices(record, index, len(records), run)
        if not choices:
            raise Misfit(f"it lies outside the input's {len(run)} tokens and {len(run.call_lengths)} calls")
        of_one_call = record.call is not None or len(records) > 1
        if math.prod(record.shape):
            pieces.append((_row_piece if node.width else _attention_piece)(node, record, choices, of_one_call, run))
    if not pieces:
        raise Misfit("it is empty")
    rows, order = np.unique(np.concatenate([piece.rows for piece in pieces]), return_index=True)
    if len(rows) < sum(len(piece.rows) for piece in pieces):
        raise Misfit("it was recorded more than once for the same token")
    columns = min(piece.columns for piece in pieces)
    in_order = bool((np.diff(order) > 0).all())
    starts = np.cumsum([0, *(len(piece.rows) for piece in pieces)])

    def read(indices: Array) -> Array:
        places = indices if in_order else np.sort(order[indices])
        cuts = np.searchsorted(places, starts).tolist()
        parts = [
            piece.read(places[first:stop] - start)[:, :columns]
            for piece, start, first, stop in zip(pieces, starts, cuts, cuts[1:], strict=False)
            if first < stop
        ]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return values if in_order else values[np.searchsorted(places, order[indices])]

    step, label = max(record.step for record in records), records[0].label or records[0].name
    observation = Observation(node, label, records[0].type, rows, columns, read, step, records=records)
    softmax = model.graph.sibling(node, "probs")
    if softmax and isinstance(softmax.operation, Softmax):
        observation.window = softmax.operation.window
    return observation


def _row_piece(node: Node, record: Record, choices: list[Array], of_one_call: bool, run: Run) -> _Piece:
    if record.shape == (len(choices[0]), node.width):
        return _Piece(choices[0], node.width, lambda indices: record.take(1, record.shape[0], indices)[0])
    counts = [len(rows) for rows in choices]
    if node.role.endswith("_cache") and of_one_call and record.positions is None:
        # The whole cache, or its window: the call's own rows are the last ones.
        counts += range(int(choices[0][-1]) + 1, counts[0], -1)
        choices += choices[:1] * (len(counts) - len(choices))
    shape = [size for size in record.shape if size > 1] or [1]
    size = math.prod(shape)
    head_size = node.width // node.heads if node.heads else 0

    def piece(rows: Array, count: int, heads_first: bool = False) -> _Piece:
        def read(indices: Array) -> Array:
            values = record.take(node.heads if heads_first else 1, count, indices + count - len(rows))
            return values.swapaxes(0, 1).reshape(len(indices), -1)

        return _Piece(rows, min(size // count, node.width), read)

    fitting = list(zip(choices, counts, strict=True))
    for rows, count in fitting:
        if size == count * node.width and shape in ([size], [count, node.width], [count, node.heads, head_size]):
            return piece(rows, count)
        if count == 1 and shape == [node.heads, head_size]:
            return piece(rows, count)
        if shape == [node.heads, count, head_size]:
            return piece(rows, count, heads_first=True)
    if len(record.shape) == 2 and record.shape[1] == 1:
        shape = list(record.shape)
    for rows, count in fitting:
        columns = size // count
        # A padded vocabulary is at most a little wider.
        fits = columns < node.width or (node.role == "logits" and columns <= node.width + 1024)
        if fits and shape == ([size] if count == 1 else [count, columns]):
            return piece(rows, count)
    raise Misfit(f"its shape is {list(record.shape)}, where [{counts[0]}, {node.width}] is expected")


def _attention_piece(node: Node, record: Record, choices: list[Array], of_one_call: bool, run: Run) -> _Piece:
    keys = record.shape[-1] if record.shape else 0
    for rows in choices:
        leading = [size for size in record.shape[:-1] if size > 1]
        if leading == [size for size in (node.heads, len(rows)) if size > 1]:
            break
    else:
        raise Misfit(f"its shape is {list(record.shape)}, where [{node.heads}, {len(choices[0])}, keys] is expected")
    # A sliding cache holds only the most recent keys.
    first = max(int(rows.max()) + 1 - keys, 0)
    if first and not of_one_call:
        raise Misfit(f"it has {keys} keys for {len(run)} tokens")

    def read(indices: Array) -> Array:
        values = record.take(node.heads, len(rows), indices)[..., : len(run)]
        whole = np.full((len(indices), node.heads, len(run)), -np.inf if node.role == "scores" else 0, np.float32)
        whole[..., first : first + values.shape[-1]] = values.swapaxes(0, 1)
        return whole.reshape(len(indices), -1)

    return _Piece(rows, node.heads * len(run), read)
