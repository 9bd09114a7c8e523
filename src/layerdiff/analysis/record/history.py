"""Turns a series of reports into the record of an investigation."""

from collections import defaultdict
from collections.abc import Sequence

from layerdiff.analysis.record.baseline import follow
from layerdiff.analysis.record.sightings import Sighting, same_fault
from layerdiff.finding import NodeResult, Report
from layerdiff.graph.names import role_of
from layerdiff.report.history import Cleared, History, Step
from layerdiff.report.text import counted, figure


def make_history(reports: Sequence[tuple[str, Report]]) -> History:
    """From named reports, oldest first."""
    steps: list[Step] = []
    known: list[Sighting] = []
    seen: list[tuple[int, Sighting]] = []
    for number, (name, report) in enumerate(reports, 1):
        fates = follow(known, steps[-1].report if steps else None, report)
        steps.append(Step(name, report, [fate.change for fate in fates]))
        # A fault that this run could not check stays open for the next.
        known = [fate.sighting for fate in fates if fate.state != "fixed"]
        seen += [(number, each) for each in known if each.report is report]
    last = steps[-1]
    untested = [
        f"Whether this is fixed: {each.title}; {each.caveat}." for each in last.changes if each.state == "not checked"
    ]
    untested += [
        f"At {finding.evidence_node}, this input cannot test: {', '.join(finding.untestable)}."
        for finding in last.report.findings
        if finding.untestable
    ]
    return History(steps, [*_agreeing(steps), *_rejected(seen)], list(dict.fromkeys([*untested, *last.report.gaps])))


def _agreeing(steps: Sequence[Step]) -> list[Cleared]:
    """The operations that agreed in every layer when they were last captured."""
    latest: dict[str, tuple[int, list[NodeResult]]] = {}
    for number, step in enumerate(steps, 1):
        by_role = defaultdict(list)
        for node in step.report.nodes:
            by_role[role_of(node.name)].append(node)
        # One token clears nothing: RoPE, masks and the score scale all do nothing at position 0.
        telling = len(step.report.tokens) > 1
        latest |= {role: (number, nodes) for role, nodes in by_role.items() if telling or not _all_agree(nodes)}
    cleared = []
    for number, step in enumerate(steps, 1):
        roles = {role: nodes for role, (run, nodes) in latest.items() if run == number and _all_agree(nodes)}
        if nodes := [node for each in roles.values() for node in each]:
            worst = max(nodes, key=lambda node: node.excess)
            evidence = (
                f"{counted(len(nodes), 'tensor')} agree on {counted(len(step.report.tokens), 'token')}; nearest to its "
                f"limit is {worst.name}, with error {figure(worst.error)} where rounding explains {figure(worst.noise)}"
            )
            cleared.append(Cleared(f"Any fault in {', '.join(roles)}", number, evidence))
    return cleared


def _all_agree(nodes: Sequence[NodeResult]) -> bool:
    return all(node.status == "agrees" for node in nodes)


def _rejected(seen: Sequence[tuple[int, Sighting]]) -> list[Cleared]:
    """For each fault, as it was last seen, the other causes that were tried and that no run proved there."""
    cleared = []
    for index, (number, sighting) in enumerate(seen):
        finding = sighting.finding
        node = next((each for each in sighting.report.nodes if each.name == finding.evidence_node), None)
        if node is None or node.min == node.max == 0:  # zeros would hide any second fault
            continue
        if any(same_fault(sighting, each) or each.finding.evidence_node == node.name for _, each in seen[index + 1 :]):
            continue
        proven = {name for _, each in seen if each.cause and each.operations & sighting.operations for name in each.ids}
        if ids := [each for each in finding.ruled_out if each not in proven]:
            evidence = "each would have shown there, and none gives the engine's numbers"
            if sighting.cause and sighting.cause.error is not None and finding.error is not None:
                errors = figure(finding.error), figure(sighting.cause.error)
                causes = " with ".join(each.id for each in finding.proven)
                evidence += f"; {causes} takes the error from {errors[0]} to {errors[1]}"
            cleared.append(Cleared(f"At {node.name}: {', '.join(sorted(ids))}", number, evidence))
    return cleared
