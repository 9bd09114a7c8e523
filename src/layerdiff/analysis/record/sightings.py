"""Recognises one fault in two reports, whose nodes, fitted numbers and grouping may differ."""

from dataclasses import dataclass
from functools import cached_property

from layerdiff.finding import Cause, Finding, Report
from layerdiff.graph.names import role_of


@dataclass(frozen=True, eq=False)
class Sighting:
    """A fault, as one report saw it."""

    report: Report
    finding: Finding
    cause: Cause | None
    """If one is proven."""

    @property
    def title(self) -> str:
        if self.cause and len(self.finding.proven) > 1:
            return self.cause.engine_does or self.cause.id
        return self.finding.title

    @cached_property
    def causes(self) -> list[Cause]:
        return [self.cause] if self.cause else self.finding.causes

    @cached_property
    def ids(self) -> set[str]:
        return {name for cause in self.causes for name in (cause.id, *cause.same_maths)}

    @cached_property
    def operations(self) -> set[str]:
        """What the cause changes is the same however much was captured; the blamed nodes are not."""
        changed = {operation for cause in self.causes for operation in cause.operations}
        return changed or set(map(role_of, self.finding.nodes))


def sightings(report: Report) -> list[Sighting]:
    """Faults that only explain a node together may share a finding, and can still be fixed one at a time."""
    leading = [Sighting(report, each, each.proven[0] if each.proven else None) for each in report.findings]
    result = list(leading)
    for finding in report.findings:
        for companion in (Sighting(report, finding, cause) for cause in finding.proven[1:]):
            if not any(each.cause and same_fault(each, companion) for each in result):
                result.append(companion)
    return result


def same_fault(one: Sighting, other: Sighting) -> bool:
    if (one.finding.source, bool(one.finding.nodes)) != (other.finding.source, bool(other.finding.nodes)):
        return False
    if not one.finding.nodes:
        return one.title == other.title or (_related(one, other) and not (one.finding.error or other.finding.error))
    if one.cause and other.cause:
        return _related(one, other) and bool(one.operations & other.operations) and _layers_meet(one, other)
    return _may_be(one, other) or _may_be(other, one)


def _related(one: Sighting, other: Sighting) -> bool:
    """`KIND.other` is what a search says when it has the numbers but no simpler name for them."""
    return not one.ids.isdisjoint(other.ids) or any(
        f"{cause.kind}.other" in second.ids for first, second in ((one, other), (other, one)) for cause in first.causes
    )


def _layers_meet(one: Sighting, other: Sighting) -> bool:
    first, second = one.finding.scope.layers, other.finding.scope.layers
    return not first or not second or not set(first).isdisjoint(second)


def _may_be(unproven: Sighting, other: Sighting) -> bool:
    """Error with no proven cause is known only by its place: its nodes, and what was not captured before them."""
    if unproven.cause:
        return False
    own, theirs = set(unproven.finding.nodes), set(other.finding.nodes)
    if own & theirs:
        return True
    if not _layers_meet(unproven, other):
        return False
    return bool(unproven.operations & other.operations) or bool(theirs & _regions(unproven, other.report))


def _regions(sighting: Sighting, denser: Report) -> set[str]:
    """The nodes of another report that this sighting's replays passed through uncaptured."""
    captured = {node.name for node in sighting.report.nodes}
    blamed, hidden, inside = set(sighting.finding.nodes), set(), False
    order = [node.name for node in denser.nodes]
    for name in reversed(order):
        # Only the residual stream cuts a region for certain: any other capture leaves a way around it.
        inside = name in blamed or (inside and not (name in captured and role_of(name) == "out"))
        if inside and name not in captured:
            hidden.add(name)
    return hidden
