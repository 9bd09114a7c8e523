"""The tokens and calls that a trace holds."""

from collections import defaultdict

import numpy as np

from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.trace.node_names import INPUT_NAMES
from layerdiff.trace.trace import Named, Record, Trace

_FEWEST_TOKENS = 3


def recorded_run(trace: Trace, records: Named) -> Run | None:
    if trace.calls:
        return Run.from_calls(trace.calls)
    tokens, steps = (
        [_whole_numbers(record, trace) for name, record in records if name == wanted] for wanted in INPUT_NAMES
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


def name_inputs(records: Named, model: Model) -> Named:
    """Without `tokens`, the only list of integers that can be ids gets that name, and likewise `steps`."""
    if any(name == "tokens" for name, _ in records):
        return records
    parts = defaultdict(list)
    for name, record in records:
        if "int" in record.type and record.size == max(record.shape, default=1) and name != "next_token":
            parts[name].append(record.load().reshape(-1).astype(np.int64))
    lists = {name: np.concatenate(each) for name, each in parts.items()}
    # Positions, masks and the indices of calls only ever rise by one, or stay.
    counting = {name for name, values in lists.items() if np.isin(np.diff(values), (0, 1)).all()}
    ids = [name for name, values in lists.items() if name not in counting and len(values) >= _FEWEST_TOKENS]
    if len(ids) != 1 or not 0 <= lists[ids[0]].min() <= lists[ids[0]].max() < model.vocabulary:
        return records
    length = len(lists[ids[0]])
    steps = [
        name for name in counting if len(lists[name]) == length and 0 == lists[name][0] < lists[name][-1] < length - 1
    ]
    names = {ids[0]: "tokens"} | ({steps[0]: "steps"} if len(steps) == 1 and "steps" not in lists else {})
    return [(names.get(name, name), record) for name, record in records]


def _whole_numbers(record: Record, trace: Trace) -> Array:
    values = record.load()
    if sum(size > 1 for size in record.shape) > 1:
        raise InputError(f"{trace.origin}: `{record.name}` holds a batch. Record one sequence for each trace.")
    if not (np.abs(values) < 2**31).all() or (values != np.rint(values)).any():
        raise InputError(f"{trace.origin}: `{record.name}` holds values that are not ids. Store them as integers.")
    return values.reshape(-1).astype(np.int64)
