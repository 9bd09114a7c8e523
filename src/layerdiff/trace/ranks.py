"""Dumps of tensor-parallel engines, held as one trace whose records have the attribute `rank`."""

import re
from collections.abc import Mapping
from dataclasses import replace

from layerdiff.trace.trace import Record, Trace

_MARK = re.compile(r"(?:^|[._/@-])(?:tp[._-]?rank|rank|tp)[._=-]?([0-9]{1,5})(?=$|[._/:-])", re.IGNORECASE)


def rank_in(name: str) -> tuple[int, str] | None:
    """The rank that a name such as `rank1.logits` or `dump_tp1` holds, and the name without it."""
    mark = _MARK.search(name)
    return (int(mark[1]), (name[: mark.start()] + name[mark.end() :]).lstrip("._/:-")) if mark else None


def rank_of(record: Record) -> int:
    return int(record.attributes.get("rank", 0))


def with_rank(record: Record, rank: int) -> Record:
    return replace(record, attributes={**record.attributes, "rank": rank})


def ranks_from_names(trace: Trace) -> Trace:
    """Where the names of a trace's tensors hold several ranks, make those attributes."""
    marks = [rank_in(record.name) for record in trace.records]
    if len({mark[0] for mark in marks if mark}) < 2:
        return trace
    records = [
        with_rank(replace(record, name=mark[1]), mark[0]) if mark else record
        for record, mark in zip(trace.records, marks, strict=True)
    ]
    return replace(trace, records=records)


def as_one_trace(traces: Mapping[int, Trace], origin: str) -> Trace:
    """From the trace of each rank."""
    first = traces[min(traces)]
    return replace(
        first,
        origin=origin,
        records=[with_rank(record, rank) for rank, trace in traces.items() for record in trace.records],
        calls=max((trace.calls for trace in traces.values()), key=len),
        damage=next((f"on rank {rank}, {trace.damage}" for rank, trace in traces.items() if trace.damage), ""),
        gaps=list(dict.fromkeys(gap for trace in traces.values() for gap in trace.gaps)),
    )


def by_rank(trace: Trace) -> dict[int, Trace]:
    """The trace of each rank, in order. An ordinary trace is rank 0."""
    records: dict[int, list[Record]] = {}
    for record in trace.records:
        records.setdefault(rank_of(record), []).append(record)
    return {rank: replace(trace, records=records[rank]) for rank in sorted(records)} if records else {0: trace}


def first_rank(trace: Trace) -> Trace:
    """For what has no model to join the ranks by."""
    (rank, first), *others = by_rank(trace).items()
    return replace(first, gaps=[*first.gaps, f"The tensors of all ranks but {rank}."]) if others else trace
