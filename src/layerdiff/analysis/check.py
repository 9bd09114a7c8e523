"""Checks a trace against a model."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from layerdiff.analysis.batches.shift import follow_shift
from layerdiff.analysis.binding import Binding, bind
from layerdiff.analysis.causes.investigation import Investigation
from layerdiff.analysis.causes.trial import Deadline
from layerdiff.analysis.conclusion import conclude
from layerdiff.analysis.conventions import (
    CAP_IN_SOFTMAX,
    OTHER_LAYOUT,
    caps_in_softmax,
    fits_better,
    layout_witnesses,
    other_rope_layout,
)
from layerdiff.analysis.formats_in_use import learn_precision
from layerdiff.analysis.hidden_rounding import HiddenRounding
from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.matching.review import judge_soundly, paired_past_faults
from layerdiff.analysis.observation import Observation, with_copies
from layerdiff.analysis.parts import judge_all
from layerdiff.analysis.replay import Replay
from layerdiff.analysis.score_scale import without_moved_scale
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.analysis.side_checks.screening import screen
from layerdiff.finding import Report
from layerdiff.graph.operations import Linear
from layerdiff.graph.plan import Changes
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.precision import Precision
from layerdiff.progress import Progress, silent
from layerdiff.trace.trace import Trace

_LEAST_BUDGET = 90.0  # seconds
_BUDGET_IN_SWEEPS = 40
KEPT_WEIGHTS = 1 << 30  # bytes, while causes are searched


@dataclass(frozen=True)
class Examination:
    """A report, with the replays behind it."""

    report: Report
    reference: Replay
    """The right graph, pinned to the trace."""
    imitation: Replay
    """The same, with every fault that was found."""


class _FirstLook(NamedTuple):
    """Every node that the capture can be trusted for, judged once."""

    binding: Binding
    capture: SideResult
    replay: Replay
    results: dict[str, Comparison]


def examine(
    trace: Trace,
    model: Model,
    *,
    run: Run | None = None,
    precision: str | None = None,
    rounding: Precision | None = None,
    copies: Mapping[str, Sequence[Observation]] | None = None,
    budget: float | None = None,
    crash: str = "",
    cluster: str | None = None,
    progress: Progress = silent,
) -> Examination:
    """`run` stands in where the trace has no tokens, `budget` limits the cause search in seconds, and `crash` says
    how the engine died, if it did. `rounding` is what the engine may do, where the trace cannot show that, and
    `copies` are what its other ranks hold of some nodes."""
    declared = precision or trace.metadata.get("precision")

    def first_look(binding: Binding) -> _FirstLook:
        capture = screen(binding, model)
        observed = {name: each for name, each in binding.observed.items() if name not in capture.distrusted}
        observed = with_copies(observed, copies or {})
        allowed = learn_precision(replace(binding, observed=observed), model, declared)
        replay = follow_shift(Replay(model.graph, model.store, binding.run, observed, allowed), capture.notes)
        replay, results = _sweep(replay, binding, cluster, progress)
        if plain := without_moved_scale(replay, results, capture.notes):
            replay, results = plain, judge_all(plain, cluster, lambda share: progress("Replaying", share))
        if caps := caps_in_softmax(replay, results):
            capture.notes.append(CAP_IN_SOFTMAX)
            replay = replay.edited(caps)
            results |= replay.judge(replay.affected(caps))
        return _FirstLook(binding, capture, replay, results)

    binding = bind(trace, model, run)
    binding.precision = rounding or binding.precision
    model = replace(model, graph=model.graph.edited(binding.changes))
    started = time.monotonic()
    look = judge_soundly(binding, model, first_look)
    if budget is None:
        budget = max(_LEAST_BUDGET, _BUDGET_IN_SWEEPS * (time.monotonic() - started))
    deadline = Deadline.after(budget)

    def investigated(look: _FirstLook) -> tuple[_FirstLook, Investigation]:
        hidden = HiddenRounding(declared=bool(precision or rounding) or "rounding" in trace.metadata)
        return look, _investigate(look.replay, look.results, hidden, deadline, look.capture.notes, progress)

    doubts = [f"The engine crashed: {crash}"] if crash else []
    doubts += [f"The trace is cut short: {trace.damage}."] if trace.damage else []
    # Wrong hypotheses overflow and divide by zero as a matter of course.
    with model.store.keeping(KEPT_WEIGHTS), np.errstate(all="ignore"):
        look, investigation = investigated(look)
        if surer := paired_past_faults(look.binding, model, investigation):
            again = investigated(judge_soundly(surer, model, first_look))
            look, investigation = (look, investigation) if again[1].out_of_time else again
        report = conclude(look.binding, look.capture, investigation, model, doubts, progress)
        return Examination(report, investigation.reference, investigation.replay)


def _sweep(
    replay: Replay, binding: Binding, cluster: str | None, progress: Progress
) -> tuple[Replay, dict[str, Comparison]]:
    """Judge every node, and adopt what the results show about the engine's arithmetic."""
    results = judge_all(replay, cluster, lambda share: progress("Replaying", share))

    if replay.precision.quantised_operands and binding.precision is None:
        tensors = replay.store.tensors
        products = replay.frontier(
            node.name
            for node in replay.graph
            if isinstance(node.operation, Linear) and tensors[node.operation.weight.name].block > 1
        )
        # Quantised activations would show in every row, so their absence is proof, and allows a finer check.
        # Of a few rows, all can be that close by luck.
        ratios = [results[name].row_ratios for name in products]
        if sum(each.max() < (0.15 if len(each) >= 8 else 0.05) for each in ratios) > len(products) / 4:
            replay = replace(replay, precision=replace(replay.precision, quantised_operands=False))
            results |= replay.judge(replay.affected(products))
    return replay, results


def _investigate(
    replay: Replay,
    results: dict[str, Comparison],
    hidden: HiddenRounding,
    deadline: Deadline,
    notes: list[str],
    progress: Progress,
) -> Investigation:
    """Search for causes, in the layout of Q and K that the engine uses."""

    def under(changes: Changes) -> Investigation:
        edited = replay.edited(changes)
        investigation = Investigation(
            edited, results | edited.judge(edited.affected(changes)), hidden, deadline, progress
        )
        investigation.run()
        return investigation

    witnesses = layout_witnesses(replay, {name for name, each in results.items() if each.fails})
    changes = other_rope_layout(replay.graph) if witnesses else {}
    plain = None if changes and fits_better(replay, changes, witnesses) else under({})
    if plain and not (changes and _may_hide_layout(plain, witnesses)):
        return plain
    other = under(changes)
    if plain and (len(other.failing), len(other.solved)) >= (len(plain.failing), len(plain.solved)):
        return plain
    notes.append(OTHER_LAYOUT)
    return other


def _may_hide_layout(investigation: Investigation, witnesses: list[str]) -> bool:
    """A fault in the projections themselves hides their layout, which then looks like one more fault, or like none."""
    reordered = any(each.suspect.fault.id == "weight_layout.permuted_by_head" for each in investigation.solved)
    return reordered or not set(witnesses).isdisjoint(investigation.unexplained)
