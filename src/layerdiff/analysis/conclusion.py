"""Draws the verdict from an investigation, and writes the report."""

from dataclasses import replace

import numpy as np

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.causes.investigation import NEAR_LIMIT, Investigation
from layerdiff.analysis.conventions import (
    folded_scales,
)
from layerdiff.analysis.findings import make_findings
from layerdiff.analysis.gaps import describe_run, list_gaps, some
from layerdiff.analysis.matching.account import account_for, withhold_doubtful
from layerdiff.analysis.replay import CAREFUL_SAMPLES
from layerdiff.analysis.side_checks.extras import check_extras
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.analysis.table import node_table
from layerdiff.finding import Finding, Report
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import Noise
from layerdiff.progress import Progress

_UNRELATED = 0.5  # a relative error


def conclude(
    binding: Binding,
    capture: SideResult,
    investigation: Investigation,
    model: Model,
    doubts: list[str],
    progress: Progress,
) -> Report:
    """`doubts` keep a trace without findings from agreeing."""
    account = account_for(binding)
    notes = [*binding.notes, *account.notes, *capture.notes]
    failed = investigation.failures or investigation.failing
    findings = _diagnose(investigation, notes, doubts, progress) if failed else []
    replay, results = investigation.replay, investigation.results
    findings = withhold_doubtful(findings, binding, account.gaps)

    def expected(name: str, rows: Array) -> Array:
        noise = Noise(replay.precision, CAREFUL_SAMPLES)
        ((_, lanes),) = replay.evaluator.values({name: rows}, noise)
        return noise.at("output", lanes)

    extras = check_extras(replace(binding, observed=dict(replay.observed)), model, expected)
    blamed = {name for finding in findings for name in finding.nodes}
    # A wrong weight also shows in the operation that reads it, and that is one fault.
    repeated = [each for each in extras.findings if each.nodes and blamed.issuperset(each.nodes)]
    notes += [f"{each.title}." for each in repeated]
    findings = [*capture.findings, *findings, *(each for each in extras.findings if each not in repeated)]

    spoilt = [name for name, each in results.items() if not each.judged or not np.isfinite(each.mean)]
    blocked = {*investigation.downstream, *investigation.failing, *spoilt} - blamed
    drowned = [name for name, each in results.items() if each.error > _UNRELATED and not each.fails]
    drowned = [name for name in drowned if name not in blocked and name not in blamed]
    checked = len(results) - len(blocked) - len(drowned) + extras.checked
    if spoilt and not findings:
        doubts.append(f"The engine and the reference both give NaN or infinity at {spoilt[0]}. Check the model file.")
    doubts += account.doubts
    if checked <= ("embed" in results):
        doubts.append("Nothing beyond the embedding could be judged.")
    gaps = list_gaps(replay, results, account.gaps, [name for name in results if name in blocked])
    gaps += [f"Not judged, because error and noise are both as large as the values: {some(drowned)}."] * bool(drowned)
    # The table gives errors against the right graph, except where only a fault's imitation lets a node be judged.
    shown = results | {name: each for name, each in investigation.first_results.items() if each.excess <= NEAR_LIMIT}
    shown |= {name: investigation.failures[name] for name in blamed & investigation.failures.keys()}
    return Report(
        "diverges" if findings else "inconclusive" if doubts else "agrees",
        f"{checked} tensor{'s' * (checked != 1)} checked at {replay.precision} · {describe_run(replay)}",
        findings,
        [*notes, *investigation.hidden.notes, *extras.notes],
        [*doubts, *gaps, *capture.gaps, *extras.gaps],
        node_table(replay.observed, shown, {*blocked, *drowned}),
        model.name,
        str(replay.precision),
        binding.run.tokens.tolist(),
        binding.run.call_lengths.tolist(),
        pairing=account.pairing,
        names=account.names,
    )


def _diagnose(investigation: Investigation, notes: list[str], doubts: list[str], progress: Progress) -> list[Finding]:
    harmless = folded_scales(investigation.solved, investigation.reference)
    if harmless:
        roles = " and ".join(role for each in harmless for role in each.suspect.edits)
        notes.append(f"The score scale is applied at another point: the constants on {roles} cancel.")
    solved = [each for each in investigation.solved if not any(each is other for other in harmless)]
    if investigation.out_of_time:
        notes.append("The time budget for naming causes ran out; --budget SECONDS raises it.")
    failing = investigation.unexplained
    hopeless = failing and not any(each.partial for each in investigation.unsolved.values())
    guess = investigation.hidden.by_size(investigation.replay, investigation.results, failing) if hopeless else None
    if guess and guess.in_working_type:
        notes.append(f"{guess.note}, to judge by the size of the errors. A fault as small as that would not show.")
        investigation.loosen(guess.precision)
    elif guess and not solved:
        doubts.append(
            f"The error at {failing[0]} is as large and as even as this would make it: {guess.note}. Nothing shows "
            "whether that or a small fault is the reason. Capture more of one layer, or pass --precision."
        )
        return []
    progress("Measuring each fault's effect on the output", 1.0)
    return make_findings(investigation, solved)
