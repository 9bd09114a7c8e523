"""Checks each sequence of a batch as a trace of its own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from layerdiff.analysis.batches.layout import Layout, name_inputs, read_layout
from layerdiff.analysis.batches.merging import merge
from layerdiff.analysis.batches.padding import readings
from layerdiff.analysis.batches.splitting import Splitter
from layerdiff.analysis.check import Examination
from layerdiff.analysis.gaps import some
from layerdiff.analysis.ranks.joining import bind_joined
from layerdiff.errors import InputError
from layerdiff.faults.edits import change
from layerdiff.faults.wording import counted
from layerdiff.graph.attention import Cache, Softmax
from layerdiff.graph.batch import PADDING, BatchedRun, Lane
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.operations import Embed
from layerdiff.graph.rope import Rope
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.trace.ranks import first_rank
from layerdiff.trace.renaming import NameMap, rename
from layerdiff.trace.trace import Trace

Examine = Callable[[Trace, Run, float | None], Examination]
"""Checks one sequence, with so many seconds for the search for causes."""


class Batch:
    def __init__(self, trace: Trace, model: Model, layouts: list[Layout]) -> None:
        """`layouts` are the ways to read the trace, if its padding is in doubt."""
        self._trace, self._model, self._layouts = trace, model, layouts
        head_sizes = {node.width // node.heads for node in model.graph if node.heads}
        self._splitters = [Splitter(trace, layout, head_sizes) for layout in layouts]
        self._lanes = [self._read_lanes(*each) for each in zip(layouts, self._splitters, strict=True)]

    @classmethod
    def of(cls, trace: Trace, model: Model) -> "Batch | None":
        """None for a trace of one sequence with no padding."""
        trace = name_inputs(trace)
        layout = read_layout(first_rank(trace))
        layouts = readings(layout, model.files.config) if layout else []
        if not layouts or (len(set(layouts[0].owners.tolist())) == 1 and layouts[0].sequences and not layouts[0].apart):
            return None
        if not layouts[-1].sequences:
            raise InputError(f"{trace.origin} holds only padding. Its mask must be 1 for tokens and 0 for padding.")
        return cls(trace, model, layouts)

    def nearest_run(self, asked: Run | None) -> Run:
        """The sequence that begins most like the input that the user gave."""
        runs = [self._run(-1, sequence) for sequence in self._layouts[-1].sequences]

        def shared(run: Run) -> int:
            return int((run.tokens[: len(asked)] == asked.tokens[: len(run)]).sum()) if asked else len(run)

        return max(runs, key=shared)

    def examine(self, examine: Examine, budget: float | None) -> Examination:
        sequences, misfits = self._layouts[-1].sequences, self._splitters[0].misfits
        budget = None if budget is None else budget / len(sequences)
        found: dict[int, Examination] = {}
        names: NameMap = {}
        # The longest has the most to tell of unknown names, and is not shifted by padding.
        for sequence in sorted(sequences, key=lambda each: -len(self._run(-1, each))):
            if result := self._examine_one(sequence, names, examine, budget):
                found[sequence], names = result, names or result.report.names
        first, found = next(iter(found.values()), None), dict(sorted(found.items()))
        if first is None:
            shapes = "".join(f" ({name} is {list(shape)})" for name, shape in list(misfits.items())[:1])
            raise InputError(
                f"{self._trace.origin} has no tensor with a row for a token of its batch{shapes}. "
                "Store tensors as [batch, tokens, width], with the padding that `tokens` has."
            )
        reports = {sequence: each.report for sequence, each in found.items()}
        lead = max(reports, key=lambda each: (len(reports[each].findings), len(reports[each].tokens)))
        layout = self._layouts[0]
        pads = {each: int((self._lanes[0][each].owners == PADDING).sum()) for each in layout.sequences}
        report = merge(reports, lead, [each for each in found if pads.get(each)], self._model.graph)
        if not layout.stated:
            lengths = ", ".join(str(len(each.tokens)) for each in reports.values())
            report.notes.append(f"The trace has no attention_mask. Its sequences were read as {lengths} tokens long.")
        if missing := [each for each in sequences if each not in found]:
            report.gaps.append(f"No token was captured of {counted('sequence', missing)}.")
        if misfits:
            report.gaps.append(f"Left out, because no axis counts the batch's tokens: {some(list(misfits))}.")
        if len(misfits) > len(report.nodes) and report.verdict == "agrees":
            report.verdict = "inconclusive"
            report.gaps.insert(0, "Most of the trace could not be divided into its sequences.")
        return replace(found[lead], report=replace(report, pairing=first.report.pairing, names=first.report.names))

    def _examine_one(self, sequence: int, names: NameMap, examine: Examine, budget: float | None) -> Examination | None:
        options: dict[int, tuple[Trace, Run]] = {}
        for index, layout in enumerate(self._layouts):
            slots = layout.in_order(layout.owners == sequence)
            trace = self._splitters[index].trace_of(slots, sequence, sequence == layout.sequences[0])
            if trace.records and len(slots):
                labels = {record.name for record in trace.records}
                (trace,) = rename(
                    [trace], {label: each for label, each in names.items() if label in labels and all(each)}
                )
                options[len(slots)] = trace, self._run(index, sequence)
        if len(options) < 2:
            return examine(*next(iter(options.values())), budget) if options else None
        # Whether a token at the edge is padding is settled by which reading fits, before any cause is looked for.
        trials = {length: examine(*options[length], 0) for length in sorted(options, reverse=True)}
        best = min(trials, key=lambda length: _misfit(trials[length]))
        return trials[best] if trials[best].report.verdict == "agrees" else examine(*options[best], budget)

    def _run(self, index: int, sequence: int) -> BatchedRun:
        layout = self._layouts[index]
        run = layout.run(layout.in_order(layout.owners == sequence))
        return BatchedRun(run.tokens, run.calls, sequence, self._lanes[index])

    def _read_lanes(self, layout: Layout, splitter: Splitter) -> dict[int, Lane]:
        rows = {sequence: int(layout.lanes[layout.owners == sequence][0]) for sequence in layout.sequences}
        lanes = {row: self._lane(layout, splitter, row, sequence) for sequence, row in rows.items()}
        return {sequence: lanes[row] for sequence, row in rows.items()}

    def _lane(self, layout: Layout, splitter: Splitter, row: int, sequence: int) -> Lane:
        model, slots = self._model, layout.in_order(layout.lanes == row)
        owners, run = layout.owners[slots], layout.run(slots)
        run = replace(run, tokens=run.tokens.clip(0, model.vocabulary - 1))

        @cache
        def caches(positions: tuple[int, ...], apart: bool) -> Mapping[str, Array]:
            placed = change(positions=lambda run: np.array(positions))
            alone = change(visibility=lambda run, query, key: owners[query] == owners[key])
            edits = {Rope: placed, Embed: placed} | ({Softmax: alone} if apart else {})
            changes = {
                node.name: edit(node) or node for node in model.graph if (edit := edits.get(type(node.operation)))
            }
            observed = bind_joined(splitter.trace_of(slots, sequence), model, run).observed
            pins = {name: each for name, each in observed.items() if each.node.width}
            wanted = {node.name: run.positions for node in model.graph if isinstance(node.operation, Cache)}
            return dict(Evaluator(model.graph.edited(changes), model.store, run, pins).as_read(wanted))

        return Lane(owners, None if layout.positions is None else layout.positions[slots], caches)


def _misfit(examination: Examination) -> float:
    return sum(min(np.nan_to_num(node.error, nan=1), 1) for node in examination.report.nodes if node.excess > 1)
