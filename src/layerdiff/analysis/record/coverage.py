"""Decides whether a run could have shown a fault. Only then does its absence mean anything."""

from layerdiff.analysis.record.sightings import Sighting
from layerdiff.finding import NodeResult, Report
from layerdiff.report.text import figure, shortened

_CLEAR = 3.0  # error over noise that every run would flag
_EXTRAS = ("token_probs", "next_token")


def why_unseen(sighting: Sighting, report: Report) -> str:
    """Why `report` could not have shown the fault, or nothing if it could."""
    finding = sighting.finding
    if finding.source == "file":
        return "" if "conversion" in report.compared else "the model file was not compared with its original"
    fingerprints = {each.provenance and each.provenance.model_fingerprint for each in (sighting.report, report)}
    if len(fingerprints - {None}) > 1:
        return "the model was another"
    if not finding.nodes or finding.nodes[0] in _EXTRAS:
        return _outside_the_graph(sighting, report)
    own, nodes = ({node.name: node for node in each.nodes} for each in (sighting.report, report))
    if missing := [name for name in finding.nodes if name not in nodes or nodes[name].status == "unjudged"]:
        return f"{shortened(missing, 2)} {'was' if len(missing) == 1 else 'were'} not judged"
    pairs = [(own[name], nodes[name]) for name in finding.nodes if name in own]
    reasons = [_input_gap(sighting.report, before, report, after) for before, after in pairs]
    if reasons and all(reasons):
        return reasons[0]
    if all(nodes[name].min == nodes[name].max == 0 for name in finding.nodes):
        return "another fault left its nodes all zeros"
    covering = [each for each in report.findings if set(finding.nodes) <= set(each.nodes)]
    if any(sighting.ids & set(each.untestable) for each in covering):
        return "it would not show beside another fault at its nodes"
    return ""


def _outside_the_graph(sighting: Sighting, report: Report) -> str:
    finding = sighting.finding
    about_tokens = any(cause.kind == "tokens" for cause in finding.causes)
    needed = {"tokens"} if about_tokens else set(finding.nodes)
    if not needed:  # nothing says which record showed it, so all of them must be there again
        needed = set(sighting.report.compared) - {"conversion", "tokens"}
    if missing := sorted(needed - set(report.compared)):
        return f"there was no check of {shortened(missing, 2)}"
    return "" if needed or report.verdict == "agrees" else "nothing says that its check ran"


def _input_gap(seen: Report, before: NodeResult, report: Report, after: NodeResult) -> str:
    """`before` is the node in the run that showed the fault, and `after` in the one that did not."""
    if after.noise > _CLEAR * before.noise and before.error < _CLEAR * after.noise:
        return f"noise of {figure(after.noise)} would hide its error of {figure(before.error)}"
    if after.columns < before.columns and not before.name.endswith(("scores", "probs")):
        return f"fewer columns of {after.name} were captured"
    if after.rows * len(seen.tokens) < before.rows * len(report.tokens) and after.rows < before.rows:
        return f"fewer rows of {after.name} were captured"
    position = before.first_bad_position
    if position is None:
        return ""
    if position >= len(report.tokens):
        return f"it starts at position {position}, past the end of the input"
    phase = _phases(seen)[position : position + 1]
    return "" if set(phase) <= set(_phases(report)) else f"the input had no {phase[0]}"


def _phases(report: Report) -> list[str]:
    """For each token, the kind of call that it was in."""
    return [
        "prefill" if index == 0 else "decode step" if length == 1 else "second prefill chunk"
        for index, length in enumerate(report.calls)
        for _ in range(length)
    ]
