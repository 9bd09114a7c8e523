"""Says which faults are fixed, still there or new."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layerdiff.analysis.record.coverage import why_unseen
from layerdiff.analysis.record.sightings import Sighting, same_fault, sightings
from layerdiff.finding import Baseline, Change, Report, State


@dataclass(frozen=True)
class Fate:
    sighting: Sighting
    """The latest one."""
    state: State
    caveat: str = ""

    @property
    def change(self) -> Change:
        cause = self.sighting.cause
        return Change(self.state, self.sighting.title, cause.id if cause else None, self.caveat)


def follow(known: Sequence[Sighting], previous: Report | None, report: Report) -> list[Fate]:
    """The fate in `report` of each fault that was `known` after the `previous` run, and of each that it shows."""
    current, fates = sightings(report), []
    for old in known:
        if not any(same_fault(old, each) for each in current):
            reason = why_unseen(old, report)
            fates.append(Fate(old, "not checked" if reason else "fixed", reason))
    for each in current:
        if same := [old for old in known if same_fault(old, each)]:
            lost = [old.cause.id for old in same if old.cause and not each.cause]
            caveat = f"it is where {', '.join(lost)} was, but no cause is proven now" if lost else ""
            fates.append(Fate(each, "still there", caveat))
        else:
            reason = why_unseen(each, previous) if previous else ""
            caveat = reason and f"it could not have shown before: {reason}"
            fates.append(Fate(each, "new", caveat))
    return fates


def with_baseline(report: Report, earlier: Report, name: str) -> Report:
    fates = follow(sightings(earlier), earlier, report)
    findings = [
        replace(finding, change=next(fate.state for fate in fates if fate.sighting.finding is finding))
        for finding in report.findings
    ]
    return replace(report, findings=findings, baseline=Baseline(name, [fate.change for fate in fates]))
