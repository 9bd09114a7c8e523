"""Describes the tensors of one trace: `layerdiff show`."""

import math
from collections.abc import Sequence

import numpy as np

from layerdiff.analysis.diff.side import Side
from layerdiff.numerics.formats import FLOAT16, Array
from layerdiff.report.text import counted
from layerdiff.report.trace_results import Listing, TensorSummary
from layerdiff.trace.node_names import execution_key
from layerdiff.trace.trace import Record, Trace

_BLOCK = 1 << 16  # small enough to stay in the cache
_ONES = np.ones(_BLOCK, np.float32)


def list_trace(trace: Trace) -> Listing:
    side = Side("A", trace)
    nodes = {records[0].name: name for name, records in reversed(list(side.records.items())) if execution_key(name)}
    by_label: dict[tuple[str, bool], list[Record]] = {}
    for record in trace.records:
        by_label.setdefault((record.name, "statistics" in record.attributes), []).append(record)
    faults = side.corruption()
    returning = side.returning(side.identical_groups)
    side.report_aliases(returning, [name for group in returning for name in group], faults)
    labels = [[side.records[name][0].name for name in group] for group in side.identical_groups]
    same = {label: group[0] for group in labels for label in group[1:]}
    tensors = [_summary(records, nodes.get(label), same.get(label)) for (label, _), records in by_label.items()]
    run = side.run
    about_input = f"{counted(len(run), 'token')} in {counted(len(run.call_lengths), 'call')}" if run else "no token ids"
    return Listing(
        "diverges" if faults.findings else "inconclusive",
        f"{counted(len(tensors), 'tensor')} in {trace.origin} · {about_input}",
        faults.findings,
        gaps=[*trace.gaps, *([f"The trace is cut short: {trace.damage}."] if trace.damage else [])],
        tokens=run.tokens.tolist() if run else [],
        calls=run.call_lengths.tolist() if run else [],
        tensors=tensors,
    )


def _summary(records: Sequence[Record], node: str | None, same_as: str | None) -> TensorSummary:
    first = records[0]
    summary = TensorSummary(first.name, node, first.type, list(first.shape), len(records), same_as=same_as)
    if "statistics" in first.attributes:
        printed = dict(zip(first.attributes["statistics"], first.load().tolist(), strict=True))
        summary.min, summary.max, summary.mean, summary.std = map(printed.get, ("min", "max", "mean", "std"))
        summary.shape = []
        summary.nan = sum(map(math.isnan, printed.values()))
        return summary
    count, total, squares, bounds = 0, 0.0, 0.0, []
    for record in records:
        read = record.ranges()
        for start in range(0, record.size, _BLOCK):
            values = read(start, start + _BLOCK)
            extremes = [float(values.min()), float(values.max())]
            if not max(-extremes[0], extremes[1]) <= FLOAT16.largest:
                summary.nan += int(np.isnan(values).sum())
                summary.infinite += int(np.isinf(values).sum())
                values = values[np.isfinite(values)].astype(np.float64)
                summary.beyond_float16 += int((np.abs(values) > FLOAT16.largest).sum()) * ("float" in record.type)
                extremes = [float(values.min()), float(values.max())] if len(values) else []
            sums = _sums(values)
            count, total, squares = count + len(values), total + sums[0], squares + sums[1]
            bounds += extremes
    if count:
        summary.min, summary.max, summary.mean = min(bounds), max(bounds), total / count
        summary.std = math.sqrt(max(squares / count - summary.mean**2, 0))
    return summary


def _sums(values: Array) -> tuple[float, float]:
    """Of the values and of their squares. float32 is several times faster, and will do unless they hardly vary."""
    if values.dtype == np.float32:
        total, squares = float(values @ _ONES[: len(values)]), float(values @ values)
        if squares * len(values) > 1.1 * total**2 + 1e-20:
            return total, squares
    wide = values.astype(np.float64)
    return float(wide.sum()), float(wide @ wide)
