"""The tables that `diff` and `show` add to a report."""

from collections.abc import Iterator

from layerdiff.finding import Report
from layerdiff.report.text import figure
from layerdiff.report.trace_results import DiffReport, Listing, PairDiff, TensorDiff, TensorSummary

Row = tuple[str, ...]
Table = tuple[str, list[Row]]
"""A title and rows, the headings first."""

_BEFORE, _AFTER = 3, 5  # rows around the first divergence
_SUMMARY_HEADINGS = ("Name", "Node", "Type", "Shape", "Min", "Max", "Mean", "Std", "Remarks")


def trace_tables(report: Report, whole: bool = True) -> list[Table]:
    """Unless `whole`, only what fits a screen. Other commands' reports have none."""
    if isinstance(report, Listing):
        return [("Tensors", [_SUMMARY_HEADINGS, *map(_summary_row, report.tensors)])]
    return [_agreement(report), *_pair_tables(report, whole)] if isinstance(report, DiffReport) else []


def _agreement(report: DiffReport) -> Table:
    cells = {frozenset(pair.sides): _cell(pair) for pair in report.pairs}
    columns = tuple(report.traces) if len(report.traces) > 2 else ()
    rows = [
        (letter, path, *(cells.get(frozenset((letter, other)), "") for other in columns))
        for letter, path in report.traces.items()
    ]
    return "Agreement (largest error)" if columns else "Traces", [("", "Trace", *columns), *rows]


def _pair_tables(report: DiffReport, whole: bool) -> Iterator[Table]:
    for pair in report.pairs:
        tensors = pair.tensors
        if not whole:
            at = next((index for index, each in enumerate(tensors) if each.name == pair.first_divergence), None)
            tensors = [] if len(report.traces) > 2 or at is None else tensors[max(at - _BEFORE, 0) : at + 1 + _AFTER]
        if tensors:
            title = " against ".join(pair.sides)
            if len(tensors) < len(pair.tensors):
                title += f", {len(tensors)} of {len(pair.tensors)} tensors (--all lists every one)"
            yield title, [_diff_headings(pair, whole), *(_diff_row(each, whole) for each in tensors)]


def _figures(*values: float | None) -> Row:
    return tuple("" if value is None else figure(value, 3) for value in values)


def _cell(pair: PairDiff) -> str:
    if pair.verdict == "agrees":
        return f"agree ({figure(max(tensor.error or 0.0 for tensor in pair.tensors))})"
    return f"differ at {pair.first_divergence}" if pair.verdict == "diverges" else "not compared"


def _diff_headings(pair: PairDiff, whole: bool) -> Row:
    spreads = [f"{word} {side}" for side in pair.sides for word in ("Min", "Max", "Mean")]
    rest = ("Mean |Δ|", *spreads, "Over limits") if whole else ()
    return ("Tensor", "Status", "Error", "Limit", "L2", "L∞", *rest, "First mismatch", "Remarks")


def _diff_row(tensor: TensorDiff, whole: bool) -> Row:
    spreads = [value for each in tensor.spreads for value in (each.min, each.max, each.mean)]
    rest = (*_figures(tensor.mean_difference, *(spreads or (None,) * 6)), str(tensor.mismatches or "")) if whole else ()
    remarks = (
        " against ".join(map(str, tensor.shapes)) if tensor.status == "shape mismatch" else "",
        tensor.relation,
        f"{tensor.not_finite} NaN or infinite" if tensor.not_finite else "",
        " with ".join(tensor.labels) if whole and set(tensor.labels) != {tensor.name} else "",
    )
    place = str(tensor.first_mismatch.index) if tensor.first_mismatch else ""
    measures = _figures(tensor.error, tensor.limit, tensor.l2, tensor.linf)
    return (tensor.name, tensor.status, *measures, *rest, place, "; ".join(filter(None, remarks)))


def _summary_row(tensor: TensorSummary) -> Row:
    counts = {"NaN": tensor.nan, "infinite": tensor.infinite, "would overflow float16": tensor.beyond_float16}
    remarks = [f"{count:,} {word}" for word, count in counts.items() if count]
    remarks += ["all zeros"] if tensor.min == tensor.max == 0 else []
    remarks += [f"equals {tensor.same_as}"] if tensor.same_as else []
    shape = str(tensor.shape or "statistics") + (f" × {tensor.records}" if tensor.records > 1 else "")
    node = tensor.node if tensor.node and tensor.node != tensor.name else ""
    return (
        tensor.name,
        node,
        tensor.type,
        shape,
        *_figures(tensor.min, tensor.max, tensor.mean, tensor.std),
        "; ".join(remarks),
    )
