"""A finding as labelled lines of plain text, for every renderer that people read."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from layerdiff.finding import Cause, Change, Finding, Provenance, Report, State
from layerdiff.report.text import counted, figure, shortened
from layerdiff.report.trace_results import Listing

_SOURCES = {"file": "the model file", "server": "the server", "capture": "the capture, not the engine"}
_LAYER = re.compile(r"^(layers|blk)\.\d+\.|-\d+$")


def shown_verdict(report: Report) -> str:
    """A listing compares nothing, so it has a verdict only where it finds the capture faulty."""
    return "listing" if isinstance(report, Listing) and not report.findings else report.verdict


def headline(report: Report) -> str:
    """What follows the verdict."""
    kinds = Counter("allowed fault" if finding.allowed else "fault" for finding in report.findings)
    faults = ", ".join(counted(count, noun) for noun, count in sorted(kinds.items(), reverse=True))
    return " · ".join(filter(None, (faults, report.summary)))


def marks(finding: Finding) -> list[str]:
    return [mark for mark in (finding.change, "allowed" if finding.allowed else None) if mark]


def marked_title(finding: Finding) -> str:
    return f"{finding.title} ({', '.join(marks(finding))})" if marks(finding) else finding.title


def progress_made(changes: Sequence[Change]) -> str:
    """The changes since an earlier run, counted."""
    counts = Counter(change.state for change in changes)
    text = ", ".join(f"{counts[state]} {state}" for state in get_args(State) if counts[state]) or "no fault in either"
    broke = any(change.state == "new" and not change.caveat for change in changes)
    if counts["fixed"] and counts["still there"] and not broke:
        text += ". Keep the change, even if the output is no better yet"
    return text


def describe_change(change: Change) -> str:
    return "".join([change.title, f"  [{change.id}]" if change.id else "", change.caveat and f"; {change.caveat}"])


def facts(report: Report) -> list[tuple[str, str]]:
    """What was run."""
    provenance = report.provenance or Provenance()
    lines = {
        "Model": report.model,
        "Model fingerprint": provenance.model_fingerprint,
        "Precision": report.precision,
        "Tokens": ", ".join(map(str, report.tokens)),
        "Tokens in each call": ", ".join(map(str, report.calls)),
        "Time": provenance.time,
        "Command": provenance.command,
        "Engine commit": provenance.engine_commit,
        "Note": provenance.note,
    }
    return [(label, text) for label, text in lines.items() if text]


def particulars(finding: Finding) -> list[tuple[str, str]]:
    """What a file adds to `explain`."""
    lines = {
        "measured at": finding.evidence_node,
        "nodes": ", ".join(finding.nodes),
        "ruled out": ", ".join(finding.ruled_out),
        "this input cannot test": ", ".join(finding.untestable),
    }
    return [(label, text) for label, text in lines.items() if text]


def parameters(cause: Cause) -> str:
    return ", ".join(f"{name} = {value}" for name, value in cause.params.items())


def explain(finding: Finding, report: Report) -> list[tuple[str, str]]:
    proven = finding.proven
    lines = [
        ("in", _SOURCES.get(finding.source, "")),
        ("at", _place(finding, report)),
        ("why", _evidence(finding, proven)),
        *((cause.status, _candidate(cause)) for cause in finding.causes if cause.status != "reproduced"),
        ("shape", "" if finding.explained else finding.shape),
        *(("fix", fix) for fix in dict.fromkeys(cause.fix for cause in proven)),
        ("impact", _impact(finding)),
        ("next", finding.next_step),
    ]
    return [(label, text) for label, text in lines if text]


def _place(finding: Finding, report: Report) -> str:
    # With a scope that names the layers, thirty nodes read best as their one role.
    by_role = bool(finding.scope.text)

    def short(name: str) -> str:
        return _LAYER.sub("", name) if by_role and len(finding.nodes) > 1 else name

    place = " ".join(filter(None, (shortened(map(short, finding.nodes), 5), finding.scope.text)))
    renamed = {node.name: node.engine_name for node in report.nodes if node.engine_name not in ("", node.name)}
    own = shortened((short(renamed[name]) for name in finding.nodes if name in renamed), 4)
    return f"{place}  (yours: {own})" if own else place


def _evidence(finding: Finding, proven: list[Cause]) -> str:
    if finding.error is None:
        return ""
    text = f"error {figure(finding.error)}"
    if finding.noise is not None:
        text += f", where rounding explains {figure(finding.noise)}"
    left = [cause.error for cause in proven if cause.error is not None]
    if left:
        text += f"; replayed with {'this fault' if len(proven) == 1 else 'these faults'}: {figure(min(left))}"
    return f"{text}  [{', '.join(dict.fromkeys(cause.id for cause in proven))}]" if proven else text


def _candidate(cause: Cause) -> str:
    left = "" if cause.error is None else f"; leaves error {figure(cause.error)}"
    return f"{cause.engine_does or cause.kind}{left}  [{cause.id}]"


def _impact(finding: Finding) -> str:
    if finding.impact is None:
        return ""
    divergence, agreement = finding.impact.kl_divergence, finding.impact.top1_agreement
    return f"alone: KL divergence {figure(divergence)}, same top token at {agreement:.0%} of positions"
