"""Finds what a server that shows no ids puts around a text: from its counts, and from what it goes on to write."""

from collections.abc import Iterator
from dataclasses import replace

from layerdiff.analysis.probe.greedy import judge_greedy
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.subject import Encoding, Subject

PLAIN = ("The little house by the", "What we know about water is", "import")
"""Every tokenizer that has the model's vocabulary cuts these alike, and a token before them changes what follows."""
_WRITTEN = 12
_BETTER = 3  # the factor by which another encoding must lower the regret, where counts do not show it


def count_plain(subject: Subject) -> list[int] | None:
    """The server's counts of the tokens of `PLAIN`. Some count only what was not cached, which a repeat shows."""
    *counts, again = (subject.ask(subject.spelt(text)).prompt_length or 0 for text in (*PLAIN, PLAIN[0]))
    return counts if all(counts) and again == counts[0] else None


def find_encoding(subject: Subject, counts: list[int] | None, outcome: Outcome) -> None:
    """Adopt the encoding under which the server's greedy text is the model's, among those that fit its `counts`."""

    def lengths(encoding: Encoding) -> list[int]:
        return [len(subject.encode(text, encoding)) for text in PLAIN]

    right, others = subject.right_encoding, dict(_other_encodings(subject))
    if counts and counts not in map(lengths, (right, *others)):
        surplus = {count - own for count, own in zip(counts, lengths(right), strict=True)}
        if len(surplus) == 1:
            subject.text_known = False
            evidence = f"every text: {surplus.pop():+} tokens against the model's tokenizer"
            outcome.unexplained("The server adds or drops tokens", evidence, "log the ids that the server runs")
        if len(surplus) < 2 or subject.server.takes_ids:  # it counts ids rightly, so these counts are real
            return
        counts = None
    subject.counts_trusted = counts is not None
    others = {encoding: fault for encoding, fault in others.items() if counts in (None, lengths(encoding))}
    if not others:
        return
    replies = [subject.ask(subject.spelt(text), _WRITTEN) for text in PLAIN]

    def misfit(encoding: Encoding) -> tuple[bool, float]:
        prompts = (subject.encode(text, encoding) for text in PLAIN)
        fits = [judge_greedy(subject, ids, reply) for ids, reply in zip(prompts, replies, strict=True)]
        return not all(each.plausible for each in fits), sum(each.regret for each in fits)

    counted_wrong = counts not in (None, lengths(right))
    own_wrong, own_regret = (True, 0.0) if counted_wrong else misfit(right)
    if not own_wrong:
        return
    misfits = {encoding: misfit(encoding) for encoding in others}
    best = min(misfits, key=misfits.__getitem__)
    wrong, regret = misfits[best]
    if not counted_wrong and (wrong or regret > own_regret / _BETTER):
        return  # the fault lies elsewhere
    subject.encoding = best
    outcome.checked += 1
    if fault := others[best]:
        signs = ["counts of tokens"] * counted_wrong + ["greedy texts"] * (not wrong)
        evidence = f"every text: the server's {' and '.join(signs)} are the model's with this fault"
        outcome.blame(fault, evidence, "partial" if wrong else "reproduced")
    else:
        outcome.notes.append("The server applies the chat template to plain text.")


def _other_encodings(subject: Subject) -> Iterator[tuple[Encoding, str | None]]:
    """Each with the id of the fault that it is, if it is one."""
    right = subject.right_encoding
    if subject.bos is not None:
        fault = "tokens.bos_doubled" if right.head else "tokens.bos_unwanted"
        yield replace(right, head=(subject.bos, *right.head)), fault
    if right.head:
        yield replace(right, head=()), "tokens.bos_missing"
    if right.tail:
        yield replace(right, tail=()), "tokens.eos_missing"
    elif subject.endings:
        yield replace(right, tail=(subject.endings[0],)), "tokens.eos_unwanted"
    yield replace(right, lead=" "), "tokens.spaces"
    if subject.template:
        yield subject.wrapping(), None
