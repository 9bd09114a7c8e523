"""Settles what a format leaves open, such as which token a printed row is of, by a look at the model's own values."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.distance import distance
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Named, Record, Trace

_COLUMNS = 256
_FIRST_ROWS = 8
_FIRST_NODES = 6
_AFTER_LAYERS = ("final_norm", "logits")


def known_run(trace: Trace, model: Model) -> Run | None:
    calls = trace.calls or trace.given_calls
    if not any(calls):
        return None
    run = Run.from_calls(calls)
    model.check_input(run)
    return run


def nearest(model: Model, run: Run, values: Array, options: Sequence[tuple[str, Array]]) -> int | None:
    """The index of the (node, ascending rows) that `values` `[rows, columns]` are clearly nearest to, if any."""
    wanted: dict[str, Array] = {}
    for name, rows in options:
        wanted[name] = np.union1d(wanted.get(name, rows), rows)
    replayed = dict(Evaluator(model.graph, model.store, run).values(wanted, columns=_COLUMNS))
    distances = [distance(values, replayed[name][0, np.searchsorted(wanted[name], rows)]) for name, rows in options]
    best, second = sorted([*distances, np.inf])[:2]
    return distances.index(best) if best < min(0.9, 0.75 * second) else None


def place_lone_rows(named: Named, model: Model, run: Run) -> Named:
    """Give positions to single rows that have none. The nth may be of token n, or the first or last of call n."""
    lone: dict[str, list[Record]] = defaultdict(list)
    for name, record in named:
        single = name in model.graph and record.size <= model.graph[name].width
        if single and record.positions is None and "statistics" not in record.attributes:
            lone[name].append(record)
    positions: dict[int, int] = {}
    # One logger prints all the layers alike, and a fault has had the least effect on the first. Logits are apart.
    groups = defaultdict(list)
    for name in sorted(lone, key=model.graph.order.__getitem__):
        groups[name if name in _AFTER_LAYERS else "", len(lone[name])].append(name)
    for names in groups.values():
        schemes = _schemes(lone[names[0]], run, last_first=names[0] == "logits")
        verdicts = (_nearest_scheme(model, run, name, lone[name], schemes) for name in names[:_FIRST_NODES])
        chosen = schemes[next((index for index in verdicts if index is not None), 0)]
        for name in names:
            positions |= {id(record): position for record, position in zip(lone[name], chosen, strict=True)}
    return [
        (name, replace(record, positions=(positions[id(record)],)) if id(record) in positions else record)
        for name, record in named
    ]


def _schemes(records: Sequence[Record], run: Run, last_first: bool) -> list[tuple[int, ...]]:
    """The positions that the records may have, the most likely first."""
    count, starts, ends = len(records), np.unique(run.call_start), run.last_rows
    by_call = (ends, starts) if last_first else (starts, ends)
    calls = [record.call for record in records if record.call is not None and record.call < len(ends)]
    if len(calls) == count:
        options: Iterable[Array] = [rows[calls] for rows in by_call]
    else:
        # A log may go on past the given tokens, with generated ones.
        continued = [np.concatenate([rows, len(run) + np.arange(count)])[:count] for rows in by_call]
        options = [*continued, np.arange(count)] if count != len(run) else [np.arange(count), *continued]
    return list(dict.fromkeys(tuple(rows.tolist()) for rows in options))


def _nearest_scheme(
    model: Model, run: Run, name: str, records: Sequence[Record], schemes: Sequence[tuple[int, ...]]
) -> int | None:
    if len(schemes) == 1:
        return 0
    count = min(_FIRST_ROWS, *(sum(position < len(run) for position in scheme) for scheme in schemes))
    columns = min(record.size for record in records)
    values = np.stack([record.ranges()(0, columns) for record in records[:count]])
    distinct = list(dict.fromkeys(scheme[:count] for scheme in schemes))
    index = nearest(model, run, values, [(name, np.array(rows)) for rows in distinct])
    if index is None:
        return None
    alike = [each for each, scheme in enumerate(schemes) if scheme[:count] == distinct[index]]
    if len(alike) == 1:
        return alike[0]
    # The calls began with a single token, so only later rows can tell.
    inside = [each for each in alike if schemes[each][count] < len(run)]
    later, records = [schemes[each][count:] for each in inside], records[count:]
    outside = next((each for each in alike if each not in inside), None)
    if outside is None:
        return inside[_nearest_scheme(model, run, name, records, later) or 0]
    # Generated tokens cannot be looked at. Rows of the prompt's tokens fit those better than their neighbours.
    later = [tuple(row for row in scheme if row < len(run)) for scheme in later[:1]]
    decoys = [scheme[1:] + scheme[:1] for scheme in later if len(scheme) > 1]
    return inside[0] if decoys and _nearest_scheme(model, run, name, records, later + decoys) == 0 else outside


def within_run(named: Named, run: Run) -> tuple[Named, list[str]]:
    """Without the rows of tokens past those known, and a note of that."""
    kept = [(name, record) for name, record in named if max(record.positions or (0,)) < len(run)]
    if len(kept) == len(named) or not kept:
        return named, []
    return kept, [f"{len(named) - len(kept)} rows lie past the {len(run)} known tokens, and were not checked."]
