"""Makes one report of those of a batch's sequences."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile

from layerdiff.analysis.gaps import INPUT_GAP
from layerdiff.faults.wording import counted
from layerdiff.finding import Finding, NodeResult, Report, Verdict
from layerdiff.graph.node import Graph

_GRAVITY = {"agrees": 0, "unjudged": 1, "inconclusive": 1, "diverges": 2}

_Sighting = tuple[int, Finding]


def merge(reports: Mapping[int, Report], lead: int, padded: Collection[int], graph: Graph) -> Report:
    """`lead` gives the tokens that the report shows."""
    longest = max(reports.values(), key=lambda report: len(report.tokens))
    doubts = {
        sequence: list(takewhile(lambda gap: not gap.startswith(INPUT_GAP), report.gaps))
        for sequence, report in reports.items()
    }
    others = {sequence: report.gaps[len(doubts[sequence]) + 1 :] for sequence, report in reports.items()}
    gaps = [*_said(doubts), *(gap for gap in longest.gaps if gap.startswith(INPUT_GAP)), *_said(others)]
    findings = [_one_finding(group, reports.keys(), padded, graph) for group in _by_fault(reports)]
    findings.sort(key=lambda finding: graph.order.get(finding.nodes[0], -1) if finding.nodes else -1)
    nodes = _node_table(reports.values(), graph)
    checked = sum(node.status != "unjudged" for node in nodes)
    tokens = sum(len(report.tokens) for report in reports.values())
    verdicts: list[Verdict] = [report.verdict for report in reports.values()]
    return replace(
        reports[lead],
        verdict=max(verdicts, key=_GRAVITY.__getitem__),
        summary=(
            f"{checked} tensor{'s' * (checked != 1)} checked at {longest.precision} · "
            f"{tokens} tokens in {len(reports)} sequence{'s' * (len(reports) != 1)}"
        ),
        findings=findings,
        notes=_said({sequence: report.notes for sequence, report in reports.items()}),
        gaps=gaps,
        nodes=nodes,
    )


def _said(lines: Mapping[int, list[str]]) -> list[str]:
    """Each line once, with its sequences unless all have it."""
    sequences: dict[str, list[int]] = {}
    for sequence in sorted(lines):
        for line in dict.fromkeys(lines[sequence]):
            sequences.setdefault(line, []).append(sequence)
    return [
        line if len(having) == len(lines) else f"{counted('Sequence', having)}: {line}"
        for line, having in sequences.items()
    ]


def _ids(finding: Finding) -> set[str]:
    """What it is proven to be, or may be. Faults that need each other list each other, each with itself first."""
    causes = finding.proven[:1] or [cause for cause in finding.causes if cause.status == "tied"]
    return {each for cause in causes for each in (cause.id, *cause.same_maths)}


def _by_fault(reports: Mapping[int, Report]) -> list[list[_Sighting]]:
    """Each group starts with its best explained finding, and holds at most one of each sequence."""
    sightings = [(sequence, finding) for sequence, report in reports.items() for finding in report.findings]
    sightings.sort(key=lambda each: (not each[1].explained, not _ids(each[1]), -len(reports[each[0]].tokens)))
    groups: list[list[_Sighting]] = []
    for sequence, finding in sightings:
        free = (group for group in groups if all(sequence != other for other, _ in group))
        if group := next((group for group in free if _same_fault(group[0][1], finding)), None):
            group.append((sequence, finding))
        else:
            groups.append([(sequence, finding)])
    return groups


def _same_fault(known: Finding, other: Finding) -> bool:
    roles = [{name.rpartition(".")[2] for name in each.nodes} for each in (known, other)]
    if known.source != other.source or (roles[0].isdisjoint(roles[1]) and any(roles)):
        return False
    if not _ids(other):
        return not set(known.nodes).isdisjoint(other.nodes) or known.title == other.title
    return not _ids(known).isdisjoint(_ids(other))


def _one_finding(group: list[_Sighting], judged: Collection[int], padded: Collection[int], graph: Graph) -> Finding:
    lead, sequences = group[0][1], sorted(sequence for sequence, _ in group)
    names = {name for _, finding in group for name in finding.nodes}
    scope, shape = lead.scope, lead.shape
    # A faint fault shows in more layers of some sequences than of others.
    widest = max((finding for _, finding in group), key=lambda finding: len(finding.nodes))
    if widest.scope.layers != scope.layers:
        scope = widest.scope
    if len(sequences) < len(judged):
        kind = f", the padded one{'s' * (len(sequences) > 1)}" if set(sequences) == set(padded) else ""
        where = f"seen only in {counted('sequence', sequences)} of {len(judged)}{kind}"
        scope = replace(scope, text=", ".join(filter(None, (scope.text, where))), sequences=sequences)
    if _ids(lead) and (open_in := [sequence for sequence, finding in group if not _ids(finding)]):
        shape = f"this was not shown to explain the error at the same nodes in {counted('sequence', open_in)}"
    return replace(lead, nodes=sorted(names, key=lambda name: graph.order.get(name, -1)), scope=scope, shape=shape)


def _node_table(reports: Iterable[Report], graph: Graph) -> list[NodeResult]:
    """Each node as it is in its worst sequence, with the rows of all."""
    results: dict[str, list[NodeResult]] = {}
    for report in reports:
        for node in report.nodes:
            results.setdefault(node.name, []).append(node)
    return [
        replace(
            max(results[name], key=lambda node: (_GRAVITY[node.status], node.excess)),
            rows=sum(node.rows for node in results[name]),
        )
        for name in sorted(results, key=graph.order.__getitem__)
    ]
