"""Checks that a reply does not depend on other requests. Caches and batches move the numbers, so noise is allowed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from layerdiff.analysis.judge import LINE_LIMIT, Yardstick, compare, tally
from layerdiff.analysis.probe.greedy import judge_greedy
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.spelling import BROKEN
from layerdiff.analysis.probe.subject import Prompt, Subject
from layerdiff.numerics.formats import Array
from layerdiff.numerics.precision import Precision
from layerdiff.servers.connection import Refusal
from layerdiff.servers.server import Reply, Token, Top

EARLIER, CONCURRENT = "cache.earlier_request", "cache.concurrent_requests"
# Long and short, and two that start alike. Each is also the request that comes before another.
_TEXTS = (
    "The old lighthouse keeper climbed the stairs every night, and from the top he could",
    "zebra = quartz(",
    "Bonjour! Les 7 pingouins mangent du poisson",
    "The old lighthouse keeper had a",
    "Why",
    "SELECT name FROM harbours WHERE",
)
_STEPS = 6


@dataclass(frozen=True)
class Repeats:
    """The replies to a few greedy requests, made several times."""

    prompts: list[Prompt]
    first: list[Reply]
    later: list[tuple[str, str, list[Reply]]]
    """Each round with its circumstance, and the id of the fault that a difference would be."""


def repeat_requests(subject: Subject, outcome: Outcome) -> Repeats:
    prompts = [subject.prompt(text) for text in _TEXTS]

    def ask(prompt: Prompt, fresh: bool = False) -> Reply:
        return subject.ask(prompt, _STEPS, top=subject.server.gives_tops, fresh=fresh)

    first = [ask(prompt, fresh=True) for prompt in prompts]
    backwards, twice = zip(*((ask(prompt), ask(prompt)) for prompt in prompts[::-1]), strict=True)
    later = [
        ("after other requests", EARLIER, list(backwards[::-1])),
        ("right after themselves", EARLIER, list(twice[::-1])),
    ]
    try:
        with ThreadPoolExecutor(len(prompts)) as pool:
            later.append(("at the same time", CONCURRENT, list(pool.map(ask, prompts))))
    except Refusal as refusal:
        if not refusal.busy:
            raise
        outcome.gaps.append(f"Concurrent requests: the server refuses them with HTTP {refusal.status}.")
    return Repeats(prompts, first, later)


def judge_state(subject: Subject, repeats: Repeats, precision: Precision) -> Outcome:
    """What stays from an earlier request spoils the concurrent ones too, so only the first difference is reported."""
    outcome = Outcome(checked=sum(bool(each.text or each.tops) for each in repeats.first))

    @cache
    def noise(index: int, careful: bool) -> Array:
        written = subject.spelling.read(repeats.first[index]).ids
        return subject.reference.predict_reply(repeats.prompts[index].ids, written, precision, careful).noise

    for circumstance, fault_id, replies in repeats.later:
        changed = [
            (index, first, second)
            for index, (first, second) in enumerate(zip(repeats.first, replies, strict=True))
            if (first.text, first.tops) != (second.text, second.tops)
        ]
        if subject.server.gives_tops:
            for careful in (False, True):
                steps = [row for index, *pair in changed for row in _steps(*pair, noise=noise(index, careful))]
                if not (evidence := _moved(steps)):
                    break
        else:
            found = (_rewritten(subject, repeats.prompts[index], pair, precision) for index, *pair in changed)
            evidence = next(filter(None, found), "")
        if evidence:
            outcome.blame(fault_id, f"the same requests, made {circumstance}: {evidence}")
            break
    return outcome


def _steps(first: Reply, second: Reply, *, noise: Array) -> Iterator[tuple[Array, Array, float]]:
    """The log-probabilities of the same tokens in both, for as long as both have the same tokens behind them."""
    for step, (one, other, size) in enumerate(zip(first.tops, second.tops, noise, strict=False)):
        before, after = _by_name(one), _by_name(other)
        if len(before) > 1 and len(after) > 1:
            # A token that left the list is at most as likely as the last on it.
            moved = [after.get(token, min(value, *after.values())) for token, value in before.items()]
            yield np.array(list(before.values())), np.array(moved), float(size)
        if first.tokens[step] != second.tokens[step]:
            break


def _by_name(top: Top) -> dict[Token, float]:
    """Without the names that several tokens share."""
    return {token: value for token, value in top if isinstance(token, int) or (token and BROKEN not in token)}


def _moved(steps: Sequence[tuple[Array, Array, float]]) -> str:
    if not steps:
        return ""
    columns = min(len(before) for before, _, _ in steps)
    before, after = (
        np.array([row[:columns] for row in side], np.float32) for side in list(zip(*steps, strict=True))[:2]
    )
    with np.errstate(all="ignore"):
        largest = float(np.abs(after - before).max())
        # The noise is that of each logit against the mean, and both replies have it.
        after -= (after - before).mean(axis=1, keepdims=True)
        noise = np.array([size for _, _, size in steps], np.float32) * np.float32(np.sqrt(2))
        norms = np.linalg.norm(before, axis=1)
        yardstick = Yardstick(before, np.repeat(noise[:, None], columns, axis=1), norms, noise * columns**0.5 / norms)
        comparison = compare(tally(after, yardstick))
    if not comparison.fails:
        return ""
    return f"log-probabilities move by up to {largest:.2g}, and on average {comparison.ratio:.1f} times their noise"


def _rewritten(subject: Subject, prompt: Prompt, replies: Sequence[Reply], precision: Precision) -> str:
    """Two greedy texts may part only where the model rates both tokens alike."""
    fits = [judge_greedy(subject, prompt.ids, each, precision) for each in replies]
    pairs = zip(fits[0].ids, fits[1].ids, strict=False)
    parting = next((step for step, (one, other) in enumerate(pairs) if one != other), None)
    if parting is None or parting not in (fit.first_wrong for fit in fits):
        return ""
    prediction = fits[0].prediction
    one, other = prediction.logits[parting, [fit.ids[parting] for fit in fits]]
    if abs(one - other) <= LINE_LIMIT * prediction.noise[parting]:
        return ""
    texts = [subject.spelling.text(fit.ids) for fit in fits]
    return f"a greedy text changes from {texts[0]!r} to {texts[1]!r}, which rounding does not explain"
