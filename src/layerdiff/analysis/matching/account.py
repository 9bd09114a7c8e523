"""What the report says of a binding: the pairing, what was left out, and what that leaves in doubt."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.matching.series import Stray
from layerdiff.finding import Finding, Pairing
from layerdiff.graph.names import role_of
from layerdiff.report.pairing import GROUNDS
from layerdiff.report.text import counted, shortened
from layerdiff.trace.renaming import FUSED, NameMap

_LISTED_REASONS = 5


@dataclass(frozen=True)
class Account:
    pairing: list[Pairing]
    """Empty where every tensor is what its name says."""
    names: NameMap
    notes: list[str]
    gaps: list[str]
    doubts: list[str]


def account_for(binding: Binding) -> Account:
    unusual = any(source.basis != "name" or source.layout for source in binding.sources.values())
    pairing = _pairing(binding) if unusual or binding.left_out else []
    return Account(pairing, _name_map(binding), _notes(binding), _gaps(binding), _doubts(binding))


def withhold_doubtful(findings: list[Finding], binding: Binding, gaps: list[str]) -> list[Finding]:
    """Past a fault, tensors may be paired only loosely. An error there that no cause explains may be the pairing's."""

    lost = _is_mostly_unbound(binding) and any(each.basis == "sequence" for each in binding.sources.values())

    def is_doubtful(finding: Finding) -> bool:
        bases = {binding.sources[name].basis for name in finding.nodes}
        if lost:  # the engine's values were lost, so even a match may be chance
            return bases.isdisjoint(("name", "given"))
        return bases == {"sequence"} and not finding.proven

    doubtful = [finding for finding in findings[1:] if is_doubtful(finding)]
    if nodes := [name for finding in doubtful for name in finding.nodes]:
        gaps.append(f"Not blamed, because past the first fault their pairing is unsure: {shortened(nodes, 3)}.")
    return [finding for finding in findings if finding not in doubtful]


def _label(stray: Stray) -> str:
    return stray.record.label or stray.record.name


def _pairing(binding: Binding) -> list[Pairing]:
    rows = []
    for name in binding.observed:
        source = binding.sources[name]
        first, last = _label(source.strays[0]), _label(source.strays[-1])
        rows.append(Pairing(first if first == last else f"{first} … {last}", name, source.basis, source.layout))
    left = dict.fromkeys((_label(stray), why.reason, why.guess) for stray, why in binding.left_out.items())
    return rows + [Pairing(label, reason=reason, guess=guess) for label, reason, guess in left]


def _name_map(binding: Binding) -> NameMap:
    """For each label, the nodes of its records in turn, as few as repeat."""
    nodes: dict[Stray, list[str]] = {stray: [] for stray in binding.left_out}
    for name in binding.observed:
        for stray in binding.sources[name].strays:
            nodes.setdefault(stray, []).append(name)
    turns = defaultdict(list)
    unusual = set()
    for stray in sorted(nodes, key=lambda stray: stray.place):
        turns[_label(stray)].append(f" {FUSED} ".join(nodes[stray]))
        if nodes[stray] and (stray.firm or tuple(nodes[stray]) != stray.claims):
            unusual.add(_label(stray))
    return {label: _shortest_cycle(each) for label, each in turns.items() if label in unusual}


def _shortest_cycle(items: list[str]) -> list[str]:
    periods = (size for size in range(1, len(items) + 1) if items[size:] == items[: len(items) - size])
    return items[: next(periods)]


def _renamed(binding: Binding) -> dict[str, Stray]:
    """By node, the tensors whose names stand for another."""
    firsts = {name: binding.sources[name].strays[0] for name in binding.observed}
    return {
        name: stray
        for name, stray in firsts.items()
        if name not in stray.claims and (stray.claims or stray.record.name.startswith("layers."))
    }


def _notes(binding: Binding) -> list[str]:
    found = {
        name: source for name in binding.observed if (source := binding.sources[name]).basis not in ("name", "given")
    }
    if not found:
        return []
    shown = _renamed(binding) or {name: source.strays[0] for name, source in found.items()}
    examples = shortened((f"{_label(stray)} is {name}" for name, stray in shown.items()), 2)
    lead = "Some names have another meaning than ours. " if _renamed(binding) else ""
    bases = Counter(source.basis for source in found.values())
    grounds = "".join(f", {count} by {GROUNDS[basis]}" for basis, count in bases.items() if basis != "values")
    return [
        f"{lead}Paired without names: {counted(len(found), 'tensor')} ({examples}){grounds}. "
        "--save-names FILE.toml writes the pairing, to edit and pass back with --names."
    ]


def _gaps(binding: Binding) -> list[str]:
    reasons = defaultdict(list)
    for stray, why in binding.left_out.items():
        reasons[why.reason].append(_label(stray))
    listed = list(reasons.items())
    gaps = [f"Left out, because {reason}: {shortened(labels, 3)}." for reason, labels in listed[:_LISTED_REASONS]]
    if rest := [label for _, labels in listed[_LISTED_REASONS:] for label in labels]:
        gaps.append(f"Left out for other reasons: {shortened(rest, 3)}.")
    if padded := [name for name, each in binding.sources.items() if each.spare_rows and not name.endswith("_cache")]:
        gaps.append(f"Rows beyond the {counted(len(binding.run), 'token')}, taken for padding: {shortened(padded, 3)}.")
    return gaps


def _is_mostly_unbound(binding: Binding) -> bool:
    unknown = {_label(stray) for stray, why in binding.left_out.items() if why.standing != "harmless"}
    bound = {_label(stray) for source in binding.sources.values() for stray in source.strays}
    return len(unknown) > max(len(bound), len(binding.observed)) + len(binding.extras)


def _doubts(binding: Binding) -> list[str]:
    doubts = []
    suspects = [(stray, why) for stray, why in binding.left_out.items() if why.standing == "suspect"]
    if suspects:
        stray, why = min(suspects, key=lambda each: each[0].place)
        doubts.append(
            f"{_label(stray)} may be a wrong value of {why.guess}, or something else. "
            "Say which node it is with --names, or capture the tensors after it."
        )
    if _is_mostly_unbound(binding):
        doubts.append("Most of the trace could not be bound to the model's nodes.")
    # A skipped operation also leaves one node's values under another's name.
    moved = defaultdict(list)
    for name, stray in _renamed(binding).items():
        if stray.claims and role_of(stray.claims[0]) != role_of(name):
            moved[role_of(stray.claims[0])].append((name, stray))
    for each in moved.values():
        if not any(binding.sources[name].followed for name, _ in each):
            name, stray = each[0]
            doubts.append(
                f"{_label(stray)} holds the values of {name}, and no later tensor shows whether its name or the engine "
                "is wrong. Say which node it is with --names."
            )
    return doubts
