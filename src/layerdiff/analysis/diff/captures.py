"""Faults of the captures, as far as the other trace shows them."""

import numpy as np

from layerdiff.analysis.diff.pair import Pair
from layerdiff.analysis.diff.pairing import align
from layerdiff.analysis.diff.side import Side
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.finding import Cause
from layerdiff.trace.node_names import execution_key

_SAME_PROMPT = "Record both on the same token ids, and store the ids under `tokens`."
_UNRELATED = 0.9


def compare_prompts(first: Side, second: Side, result: SideResult) -> None:
    if first.run and second.run:
        count = min(len(first.run), len(second.run))
        ids = first.run.tokens[:count], second.run.tokens[:count]
        if not np.array_equal(*ids):
            at = int((ids[0] != ids[1]).argmax())
            title = f"{first.letter} and {second.letter} are traces of different prompts"
            evidence = f"at position {at} one has id {ids[0][at]}, and the other {ids[1][at]}"
            result.add_capture_fault("other_prompt", f"{title}: {evidence}", _SAME_PROMPT, [], evidence)


def compare_embeddings(pair: Pair, result: SideResult) -> None:
    """With no ids: a wrong table spoils every row, and another prompt only those whose tokens differ."""
    tensor = pair.tensors.get("embed")
    if (pair.first.run and pair.second.run) or not tensor or tensor.status != "diverges" or tensor.relation:
        return
    aligned = align("embed", pair.first, pair.second)
    if aligned is None or tensor.not_finite:
        return
    size = int(np.prod(aligned.shape))
    first, second = (read(0, size).reshape(-1, aligned.width) for read in (aligned.first, aligned.second))
    with np.errstate(all="ignore"):
        errors, sizes = (
            np.linalg.norm(each, axis=1) / np.linalg.norm(second, axis=1) for each in (first - second, first)
        )
    other = errors > 0.05
    if not other.any() or not np.median(errors[other]) > _UNRELATED or not 0.7 < np.median(sizes[other]) < 1.4:
        return
    title = f"{pair.first.letter} and {pair.second.letter} are traces of different prompts"
    evidence = f"{other.sum()} of the {len(other)} rows of embed are unrelated"
    result.add_capture_fault("other_prompt", f"{title}: {evidence}", _SAME_PROMPT, ["embed"], evidence)
    if other.all():
        finding = result.findings[-1]
        finding.title = f"{title}, or of different embedding tables"
        finding.causes[0].status, finding.next_step = "tied", _SAME_PROMPT
        finding.causes.append(
            Cause("weight_source", "weight_source.other", "tied", engine_does="Another table is read")
        )
    result.distrusted.update(pair.tensors)


def screen_side(side: Side, pair: Pair) -> SideResult:
    """Corruption counts where the tensors after it agree again, and an alias where the later tensor is right."""
    result = side.corruption()
    names = list(pair.tensors)
    spoilt = [name for name in names if name in result.distrusted]
    after = [name for name in names[names.index(spoilt[0]) :] if name not in spoilt] if spoilt else []
    if after and pair.tensors[after[0]].status != "agrees":
        result = SideResult(
            notes=[f"{side.letter}: {each.title}, or the engine read such bytes." for each in result.findings]
        )

    groups = side.identical_groups
    proven = side.returning(groups)
    wrong = {name for group in proven for name in group}
    for *members, last in groups:
        if last in pair.tensors and pair.tensors[last].status == "agrees":
            early = [name for name in members if name in pair.tensors and pair.tensors[name].status == "diverges"]
            if any(_is_well_before(name, last, names) for name in early):
                proven += [] if [*members, last] in proven else [[*members, last]]
                wrong.update(early)
    side.report_aliases(proven, [name for name in side.records if name in wrong], result)
    for finding in result.findings:
        finding.title = f"{side.letter}: {finding.title}"
    return result


def _is_well_before(name: str, later: str, names: list[str]) -> bool:
    """Neighbours, such as K and V, can be equal because one was computed with the other's weight."""
    keys = execution_key(name), execution_key(later)
    return keys[0][0] < keys[1][0] if keys[0] and keys[1] else names.index(later) - names.index(name) > 2
