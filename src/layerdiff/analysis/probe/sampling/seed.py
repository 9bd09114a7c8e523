"""Checks that the same seed gives the same draw."""

from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.sampling.draws import UNLIKELY, UNLISTED, Draws

FALSE_ALARM = 1e-4
_LOOKS = (12, 32, 64, 128)
_FLIPS = 0.3  # the most draws that rounding is taken to carry across the border between two tokens


def check_seed(draws: Draws, outcome: Outcome) -> bool:
    """Repeats plain `draws`. The least rounding changes a draw among unlikely tokens, so those do not count."""
    from scipy.special import bdtrc

    if not draws.subject.server.takes_seed:
        outcome.gaps.append("The seed: the server refuses it.")
        return False
    repeated: list[tuple[int, int]] = []
    same = 0
    for count in _LOOKS:
        draws.extend(count)
        for seed, token in list(zip(draws.seeds, draws.tokens, strict=True))[len(repeated) : count]:
            again = draws.draw(seed)
            repeated.append((draws.rank(token), draws.rank(again)))
            same += token == again
        pairs = [pair for pair in repeated if min(pair) < UNLISTED]
        changed = sum(first != second for first, second in pairs)
        if pairs and bdtrc(changed - 1, len(pairs), _FLIPS) < FALSE_ALARM / len(_LOOKS):
            outcome.blame(
                "sampling.seed_ignored", f"{count - same} of {count} draws change when their seed is sent again"
            )
            return False
        # By chance, a draw repeats no more often than the commonest token comes.
        commonest = max(draws.tokens.count(token) + 1 for token in draws.tokens) / (len(draws.tokens) + 2)
        if bdtrc(same - 1, count, commonest) < UNLIKELY:
            return True
    outcome.gaps.append(
        f"The seed: {count - same} of {count} draws change when it is sent again, which rounding may do."
    )
    return False
