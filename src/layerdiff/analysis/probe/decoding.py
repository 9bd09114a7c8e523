"""Checks the way back from a server's tokens to its text."""

from layerdiff.analysis.probe.identity import refuse_other_vocabulary
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.spelling import BROKEN
from layerdiff.analysis.probe.subject import Subject

# Every model goes on with a list like these, and no vocabulary has the llama as one token.
_PROMPTS = ("one two three, one two three, one two three, one", "a 🦙 a 🦙 a 🦙 a 🦙 a 🦙 a")
_WRITTEN = 12


def check_decoding(subject: Subject, outcome: Outcome) -> None:
    """Also tells `subject.spelling` how the server writes, so that later replies can be read."""
    spelling = subject.spelling
    replies = [subject.ask(subject.spelt(text), _WRITTEN) for text in _PROMPTS]
    text = "".join(reply.text for reply in replies)
    outcome.checked += bool(text)
    mark = spelling.raw_space
    if mark and mark in text and " " not in text:
        spelling.undecoded = True
        shown = next(reply.text[:40] for reply in replies if mark in reply.text)
        outcome.blame("tokens.undecoded", f"a reply: {shown!r} for {spelling.decoded(shown)!r}")
    refuse_other_vocabulary(subject, [top for reply in replies for top in reply.tops])
    for reply in replies if not spelling.undecoded else ():
        ids = [token for token in reply.tokens if isinstance(token, int)]
        # The last character may be cut short.
        spelt, written = spelling.tokenizer.decode(ids).rstrip(BROKEN), reply.text.rstrip(BROKEN)
        lost = [each for each in spelt if not each.isascii() and each != BROKEN and each not in written]
        if lost and len(ids) == len(reply.tokens):
            outcome.blame("tokens.broken_characters", f"a reply: {reply.text[:40]!r} for {spelt[:40]!r}")
