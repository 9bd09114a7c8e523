"""Accepts known deviations. They stay in the report, but no longer decide the verdict."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from difflib import get_close_matches

from layerdiff.analysis.gaps import INPUT_GAP
from layerdiff.errors import InputError
from layerdiff.faults.definition import KINDS
from layerdiff.faults.described import DESCRIBED
from layerdiff.finding import Cause, Finding, Report, Verdict

_KINDS = {*KINDS, *(each.kind for each in DESCRIBED.values())}


def read_allowed(ids: str | Iterable[str]) -> list[str]:
    allowed = [ids] if isinstance(ids, str) else list(ids)
    for each in allowed:
        kind, _, name = each.partition(".")
        if not name or kind not in _KINDS:
            raise InputError(
                f"--allow takes a fault's id, and {each!r} is none. Give the id that the report prints in square "
                "brackets, such as norm.epsilon; `layerdiff faults` lists them."
            )
    return allowed


def allow(report: Report, allowed: Collection[str], conclusive: bool) -> Report:
    """`conclusive` says whether the report would agree if it had no findings."""

    def accepted(finding: Finding) -> bool:
        return finding.explained and all(_names(cause) & set(allowed) for cause in finding.causes)

    findings = [replace(finding, allowed=accepted(finding)) for finding in report.findings]
    verdict: Verdict = report.verdict
    if findings and all(finding.allowed for finding in findings):
        verdict = "agrees" if conclusive else "inconclusive"
    found = {name for finding in findings for cause in finding.causes for name in _names(cause)}
    notes = [
        f"--allow {each} matched no fault."
        + "".join(f" Did you mean {near}?" for near in get_close_matches(each, found, 1, 0.8))
        for each in allowed
        if each not in found
    ]
    notes += [
        f"--allow does not cover fault {number}: proven, allowed causes must explain all of its error."
        for number, finding in enumerate(findings, 1)
        if not finding.allowed and any(_names(cause) & set(allowed) for cause in finding.causes)
    ]
    return replace(report, verdict=verdict, findings=findings, notes=[*notes, *report.notes])


def is_conclusive(replayed: Report) -> bool:
    """Whether the replay of a trace would agree if it had no findings. Its doubts, such as a crash, lead its gaps."""
    doubts = bool(replayed.gaps) and not replayed.gaps[0].startswith(INPUT_GAP)
    return not doubts and all(node.status != "unjudged" for node in replayed.nodes)


def _names(cause: Cause) -> set[str]:
    return {cause.id, *cause.same_maths}
