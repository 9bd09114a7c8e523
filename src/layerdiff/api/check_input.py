"""What a check can say about the input: the ids that ran, against those that the user gave."""

from layerdiff.finding import Report
from layerdiff.graph.run import Run
from layerdiff.inputs.comparison import compare_tokens
from layerdiff.inputs.given import GivenInput
from layerdiff.models.model import Model
from layerdiff.trace.trace import Trace


def also_compared(recorded: Trace, given: GivenInput, own: Run | None, conversion: bool) -> list[str]:
    """What was checked besides the nodes, so that a later run can tell a fixed fault from an unchecked one."""
    stems = {record.name.partition(".")[0] for record in recorded.records}
    checks = {
        "conversion": conversion,
        "tokens": sum(each is not None for each in (own, given.tokens, given.prompt)) > 1,
    }
    checks |= {stem: stem in stems for stem in ("weights", "token_probs", "next_token")}
    return [name for name, done in checks.items() if done]


def compare_inputs(model: Model, own: Run | None, given: GivenInput, asked: Run | None) -> Report:
    """What there is to say about the ids that ran. `asked` is what the user gave, or else the default input."""
    result = Report("agrees", "")
    if own:
        model.check_input(own)
    ran = own or asked
    if ran is None or asked is None:
        return result
    ids = ran.tokens.tolist()
    if given.run is None:
        if ids[: len(asked)] != asked.tokens.tolist()[: len(ids)]:
            result.notes.append("The engine ran other tokens than LAYERDIFF_TOKENS, so its own were used.")
        return result
    for flag, expected in (("--tokens", given.tokens), ("--prompt", given.prompt)):
        if expected is None or expected is ran:
            continue
        found = compare_tokens(model, ids, expected.tokens.tolist(), ("The trace" if own else "--tokens", flag))
        result.findings += [each for each in found if each not in result.findings]
        if not found and len(ran) < len(expected):
            result.gaps.append(f"The engine ran only the first {len(ran)} of the {len(expected)} tokens of {flag}.")
        elif not found and ran.call_lengths[0] > len(expected):
            result.notes.append(f"The first call holds {ran.call_lengths[0]} tokens, and {flag} only {len(expected)}.")
    return result
