"""Ties the records of a trace to the nodes of a graph and the rows of a run."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from layerdiff.analysis.observation import Observation
from layerdiff.dialects import translate
from layerdiff.dialects.translation import Translation
from layerdiff.errors import InputError
from layerdiff.graph.attention import Softmax
from layerdiff.graph.node import Node, layer_of
from layerdiff.graph.plan import Changes
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.numerics.precision import Precision
from layerdiff.trace.rows import row_choices
from layerdiff.trace.trace import Record, Trace

_INPUT_NAMES = ("tokens", "steps")
_EXTRA_NAMES = ("token_probs", "next_token")


@dataclass
class Binding:
    run: Run
    observed: dict[str, Observation] = field(default_factory=dict)
    """By node, in order of execution."""
    extras: list[tuple[str, Record]] = field(default_factory=list)
    """Records with a known meaning that are not the values of a node."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The engine's names for what could not be bound, with the reason."""
    precision: Precision | None = None
    notes: list[str] = field(default_factory=list)
    changes: Changes = field(default_factory=dict)
    """What the dialect knows this engine to do in another right way."""


@dataclass(frozen=True)
class _Piece:
    rows: Array
    columns: int
    read: Callable[[Array], Array]
    """Gives `[indices, at least the columns]`, for ascending indices into `rows`."""


class _Misfit(Exception):
    """A record whose shape its node cannot have."""


def read_run(trace: Trace, model: Model) -> Run | None:
    """The tokens and calls that the trace itself holds."""
    return _read_run(trace, translate(trace, model))


def bind(trace: Trace, model: Model, fallback: Run | None = None) -> Binding:
    translation = translate(trace, model)
    run = _read_run(trace, translation) or fallback
    if run is None or not len(run):
        raise InputError(
            f"{trace.origin} does not say which tokens the engine ran. "
            "Store their ids under the name `tokens`, or pass --tokens or --prompt."
        )
    knows_calls = trace.calls or run.calls.any() or any(name == "steps" for name, _ in translation.records)
    if fallback is not None and not knows_calls and np.array_equal(fallback.tokens, run.tokens):
        run = fallback
    model.check_input(run)
    if len({record.sequence for _, record in translation.records}) > 1:
        raise InputError(f"{trace.origin} holds several sequences. Record one sequence for each trace.")

    binding = Binding(run, precision=translation.precision, notes=list(translation.notes), changes=translation.changes)
    by_node: dict[str, list[Record]] = defaultdict(list)
    for name, record in translation.records:
        if name in _EXTRA_NAMES or name.startswith("weights.") or "statistics" in record.attributes:
            binding.extras.append((name, record))
        elif name in model.graph:
            by_node[name].append(record)
        elif name not in _INPUT_NAMES:
            binding.left_out[record.name] = "no node has this name"
    misfits = []
    for name in sorted(by_node, key=model.graph.order.__getitem__):
        try:
            binding.observed[name] = _observe(model, model.graph[name], by_node[name], run)
        except _Misfit as misfit:
            binding.left_out[by_node[name][0].name] = str(misfit)
            misfits.append(f"{by_node[name][0].name}: {misfit}")
    _refuse_strangers(trace, model, translation, binding, misfits)
    return binding


def _refuse_strangers(
    trace: Trace, model: Model, translation: Translation, binding: Binding, misfits: list[str]
) -> None:
    advice = "Pass the model and the tokens that the engine ran."
    if len(misfits) > len(binding.observed):
        raise InputError(
            f"{trace.origin} does not fit {model.name} on {len(binding.run)} tokens ({misfits[0]}). {advice}"
        )
    for name, _ in translation.records:
        layer = name.split(".")[1] if name.startswith("layers.") else ""
        if layer.isdecimal() and (layer_of(name) or 0) >= model.graph.layers:
            raise InputError(
                f"{trace.origin} has {name}, but the layers of {model.name} are 0 to {model.graph.layers - 1}. "
                "Pass the model that the engine ran, and count layers from 0."
            )
    if binding.left_out and not binding.observed and not binding.extras:
        raise InputError(
            f"{trace.origin} has no tensor with a known name (it has {', '.join(list(binding.left_out)[:4])}). "
            "Use node names such as embed, layers.0.out and logits."
        )


def _read_run(trace: Trace, translation: Translation) -> Run | None:
    if trace.calls:
        return Run.from_calls(trace.calls)
    tokens, steps = (
        [_whole_numbers(record, trace) for name, record in translation.records if name == wanted]
        for wanted in _INPUT_NAMES
    )
    if not tokens:
        return None
    run = Run.from_calls([part.tolist() for part in tokens])
    if not steps:
        return run
    calls = np.concatenate(steps)
    if len(calls) != len(run) or (np.diff(calls) < 0).any():
        raise InputError(f"{trace.origin}: `steps` must give each of the {len(run)} tokens its call's index, in order.")
    return Run(run.tokens, np.unique(calls, return_inverse=True)[1])


def _whole_numbers(record: Record, trace: Trace) -> Array:
    values = record.load()
    if sum(size > 1 for size in record.shape) > 1:
        raise InputError(f"{trace.origin}: `{record.name}` holds a batch. Record one sequence for each trace.")
    if not (np.abs(values) < 2**31).all() or (values != np.rint(values)).any():
        raise InputError(f"{trace.origin}: `{record.name}` holds values that are not ids. Store them as integers.")
    return values.reshape(-1).astype(np.int64)


def _observe(model: Model, node: Node, records: list[Record], run: Run) -> Observation:
    if not all("float" in record.type for record in records):
        raise _Misfit(f"it has type {records[0].type}")
    pieces = []
    for index, record in enumerate(records):
        choices = row_choices(record, index, len(records), run)
        if not choices:
            raise _Misfit(f"it lies outside the input's {len(run)} tokens and {len(run.call_lengths)} calls")
        of_one_call = record.call is not None or len(records) > 1
        if math.prod(record.shape):
            pieces.append((_row_piece if node.width else _attention_piece)(node, record, choices, of_one_call, run))
    if not pieces:
        raise _Misfit("it is empty")
    rows, order = np.unique(np.concatenate([piece.rows for piece in pieces]), return_index=True)
    if len(rows) < sum(len(piece.rows) for piece in pieces):
        raise _Misfit("it was recorded more than once for the same token")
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

    step = max(record.step for record in records)
    observation = Observation(node, records[0].name, records[0].type, rows, columns, read, step, records=records)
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
    raise _Misfit(f"its shape is {list(record.shape)}, where [{counts[0]}, {node.width}] is expected")


def _attention_piece(node: Node, record: Record, choices: list[Array], of_one_call: bool, run: Run) -> _Piece:
    keys = record.shape[-1] if record.shape else 0
    for rows in choices:
        leading = [size for size in record.shape[:-1] if size > 1]
        if leading == [size for size in (node.heads, len(rows)) if size > 1]:
            break
    else:
        raise _Misfit(f"its shape is {list(record.shape)}, where [{node.heads}, {len(choices[0])}, keys] is expected")
    # A sliding cache holds only the most recent keys.
    first = max(int(rows.max()) + 1 - keys, 0)
    if first and not of_one_call:
        raise _Misfit(f"it has {keys} keys for {len(run)} tokens")

    def read(indices: Array) -> Array:
        values = record.take(node.heads, len(rows), indices)[..., : len(run)]
        whole = np.full((len(indices), node.heads, len(run)), -np.inf if node.role == "scores" else 0, np.float32)
        whole[..., first : first + values.shape[-1]] = values.swapaxes(0, 1)
        return whole.reshape(len(indices), -1)

    return _Piece(rows, node.heads * len(run), read)
