"""Compares every pair of some traces, and says which one is the odd one out."""

from collections.abc import Sequence
from itertools import combinations
from string import ascii_uppercase

from layerdiff.analysis.diff.captures import compare_embeddings, compare_prompts, screen_side
from layerdiff.analysis.diff.measuring import Tolerance
from layerdiff.analysis.diff.pair import Pair
from layerdiff.analysis.diff.side import Side
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.errors import InputError
from layerdiff.finding import Finding
from layerdiff.progress import Progress
from layerdiff.report.text import counted
from layerdiff.report.trace_results import DiffReport, PairDiff
from layerdiff.trace.trace import Trace

_RENAME = "Map one's onto the other's with --names."


def diff_traces(
    traces: Sequence[Trace], precision: str | None, tolerance: Tolerance | None, progress: Progress
) -> DiffReport:
    if not 2 <= len(traces) <= len(ascii_uppercase):
        raise InputError(f"diff needs 2 to {len(ascii_uppercase)} traces, and got {len(traces)}.")
    sides = [Side(letter, trace) for letter, trace in zip(ascii_uppercase, traces, strict=False)]
    report = DiffReport("agrees", "", traces={side.letter: side.trace.origin for side in sides})
    for index, side in enumerate(sides):
        if any(map(side.counts_from_one, sides)):
            sides[index] = Side(side.letter, side.trace, from_one=True)
            report.notes.append(f"{side.letter} counts its layers from 1, and this report from 0.")
        if not side.records:
            raise InputError(f"{side.trace.origin} holds no tensors. Record the trace again.")
        cut = [f"what follows where it is cut short ({side.trace.damage})."] if side.trace.damage else []
        report.gaps += [f"{side.letter}: {gap}" for gap in (*side.trace.gaps, *cut)]
    divergences = []
    for first, second in combinations(sides, 2):
        coarser = min(first.format, second.format, key=lambda each: each.bits)
        divergences.append(_compare(Pair(first, second, precision or coarser.name, tolerance), report, progress))

    verdicts = {pair.verdict for pair in report.pairs}
    if report.findings or "diverges" in verdicts:
        report.verdict = "diverges"
    elif "inconclusive" in verdicts:
        report.verdict = "inconclusive"
    report.precision = ", ".join(dict.fromkeys(pair.precision for pair in report.pairs))
    limits = f"atol {tolerance.absolute:g}, rtol {tolerance.relative:g}" if tolerance else report.precision
    count = len({tensor.name for pair in report.pairs for tensor in pair.tensors})
    report.summary = f"{counted(count, 'tensor')} compared at {limits}"
    if len(sides) == 2:
        report.findings += divergences[0]
    else:
        report.summary += f" across {len(sides)} traces"
        report.findings += _vote(report, divergences)
    report.notes, report.gaps = list(dict.fromkeys(report.notes)), list(dict.fromkeys(report.gaps))
    return report


def _compare(pair: Pair, report: DiffReport, progress: Progress) -> list[Finding]:
    """Add the pair and any faults of its captures to the report, and return its divergences."""
    sides, prompts = (pair.first, pair.second), SideResult()
    compare_prompts(*sides, prompts)
    if not prompts.findings:
        pair.compare(progress)
    captures = [screen_side(side, pair) for side in sides]
    ignored = set().union(*(each.distrusted for each in captures))
    if "embed" not in ignored:
        compare_embeddings(pair, prompts)
    result, findings = pair.outcome(ignored | prompts.distrusted)
    for each in (prompts, *captures):
        report.findings += [finding for finding in each.findings if finding not in report.findings]
        report.notes += each.notes
    if findings and not (pair.first.run and pair.second.run):
        report.notes.append("Not every trace says which tokens it ran. Make sure that they are of the same prompt.")
    if not pair.tensors and not prompts.findings:
        summed_up = any("statistics" in record.attributes for side in sides for record in side.trace.records)
        advice = "Statistics pair only with statistics: use `layerdiff check`." if summed_up else _RENAME
        report.notes.append(f"{' and '.join(result.sides)} share no names. {advice}")
    if findings and not any(side.trace.ordered for side in sides):
        report.notes.append("These formats keep no order of execution, so it was taken from the names.")
    report.pairs.append(result)
    report.notes += pair.notes
    against = f"{' against '.join(result.sides)}: " if len(report.traces) > 2 else ""
    report.gaps += [against + gap for gap in pair.gaps]
    return findings


def _vote(report: DiffReport, divergences: Sequence[list[Finding]]) -> list[Finding]:
    """One trace is the odd one out if it is in every pair that diverges, and the others agree among themselves."""

    def is_odd(letter: str) -> bool:
        verdicts = [(letter in pair.sides, pair.verdict) for pair in report.pairs]
        return (
            all(verdict == "agrees" for own, verdict in verdicts if not own) and verdicts.count((True, "diverges")) >= 2
        )

    diverging: list[tuple[PairDiff, list[Finding]]] = [
        each for each in zip(report.pairs, divergences, strict=True) if each[1]
    ]
    odd = next(filter(is_odd, report.traces), None)
    if odd:
        report.odd_one_out = report.traces[odd]
        report.summary += f" · the odd one out is {odd}, {report.odd_one_out}"
        # The pair judged most finely shows the fault earliest.
        diverging = [min(diverging, key=lambda each: each[1][0].noise or 0.0)]
    elif diverging:
        report.summary += " · no single odd one out"
    for pair, findings in diverging:
        for finding in findings:
            finding.title = f"{' against '.join(pair.sides)}: {finding.title}"
    return [finding for _, findings in diverging for finding in findings]
