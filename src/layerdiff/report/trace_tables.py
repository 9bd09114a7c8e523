"""The tables that `diff` and `show` add to a report."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Self

from layerdiff.finding import Report
from layerdiff.report.files import ReportPaths, check_report_paths, save_reports
from layerdiff.report.markdown import table, to_markdown
from layerdiff.report.result import Result
from layerdiff.report.terminal import to_text
from layerdiff.report.text import figure, printable
from layerdiff.report.trace_results import DiffReport, Listing, PairDiff, TensorDiff, TensorSummary

Row = tuple[str, ...]

_BEFORE, _AFTER = 3, 5  # rows around the first divergence


class Tabled(Result):
    """A result with tables of its own."""

    @classmethod
    def of(cls, report: Report) -> Self:
        return cls(**{each.name: getattr(report, each.name) for each in fields(report)})

    def tables(self, whole: bool) -> Iterator[tuple[str, list[Row]]]:
        """Titles and rows, the headings first. Unless `whole`, only what fits a screen."""
        yield from ()

    def tables_as_text(self, whole: bool = False) -> str:
        return "\n\n".join(f"{title}\n{_aligned(rows)}" for title, rows in self.tables(whole))

    def __str__(self) -> str:
        return f"{to_text(self)}\n\n{self.tables_as_text()}".rstrip()

    def __repr__(self) -> str:
        return str(self)

    def to_markdown(self) -> str:
        return to_markdown(self) + self._tables_as_markdown()

    def save(self, paths: ReportPaths) -> None:
        for path in check_report_paths(paths):
            save_reports(self, path)
            if path.suffix.lower() == ".md":
                with path.open("a", encoding="utf-8") as file:
                    file.write(self._tables_as_markdown())

    def _tables_as_markdown(self) -> str:
        return "".join(f"\n## {title}\n\n{table(rows[0], rows[1:])}\n" for title, rows in self.tables(True))


class DiffResult(Tabled, DiffReport):
    def tables(self, whole: bool) -> Iterator[tuple[str, list[Row]]]:
        several = len(self.traces) > 2
        cells = {frozenset(pair.sides): _cell(pair) for pair in self.pairs}
        columns = tuple(self.traces) if several else ()
        rows = [
            (letter, path, *(cells.get(frozenset((letter, other)), "") for other in columns))
            for letter, path in self.traces.items()
        ]
        yield "Agreement (largest error)" if several else "Traces", [("", "Trace", *columns), *rows]
        for pair in self.pairs:
            tensors = pair.tensors
            if not whole:
                at = next((index for index, each in enumerate(tensors) if each.name == pair.first_divergence), None)
                tensors = [] if several or at is None else tensors[max(at - _BEFORE, 0) : at + 1 + _AFTER]
            if tensors:
                title = " against ".join(pair.sides)
                if len(tensors) < len(pair.tensors):
                    title += f", {len(tensors)} of {len(pair.tensors)} tensors (--all lists every one)"
                yield title, [_diff_headings(pair, whole), *(_diff_row(each, whole) for each in tensors)]


class ShowResult(Tabled, Listing):
    def tables(self, whole: bool) -> Iterator[tuple[str, list[Row]]]:
        headings = ("Name", "Node", "Type", "Shape", "Min", "Max", "Mean", "Std", "Remarks")
        yield "Tensors", [headings, *map(_summary_row, self.tensors)]

    def __str__(self) -> str:
        # The report's first line is a verdict, and a listing has none.
        remarks = to_text(self).partition("\n\n")[2]
        return f"{printable(self.summary)}\n\n{self.tables_as_text()}\n\n{remarks}".rstrip()


def _aligned(rows: Sequence[Row]) -> str:
    """Columns that hold nothing are left out."""
    columns = [[printable(cell) for cell in column] for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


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
