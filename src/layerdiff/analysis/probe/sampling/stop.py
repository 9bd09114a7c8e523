"""Checks stop strings, with some that are cut from the server's own greedy text."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.subject import Subject

_TEXT = "There are three things to know about rivers. The first is"
_STEPS = 16


def check_stop(subject: Subject, outcome: Outcome) -> bool:
    """Rounding may change the text, so only a stop string that is in the reply counts against the server."""
    prompt = subject.prompt(_TEXT)
    plain = subject.ask(prompt, _STEPS)
    pieces = [subject.spelling.text([token]) for token in subject.spelling.read(plain).ids]
    results = []
    for kind, stop in _stops(pieces) if not subject.spelling.undecoded else ():
        before = plain.text.partition(stop)[0]
        written, found, rest = subject.ask(prompt, _STEPS, stop=stop, top=False).text.partition(stop)
        # A stream cannot take back what it has sent, so the token that completes the string may show.
        if found and len(rest) > max(map(len, pieces)):
            outcome.blame("sampling.stop_ignored", f"the stop string {stop!r}, {kind}: it is followed by {rest[:40]!r}")
            return False
        if found and not any("stop string" in note for note in outcome.notes):
            outcome.notes.append("A reply includes the stop string that ended it. OpenAI's API leaves it out.")
        results.append(bool(found) or (stop in plain.text and written.strip() == before.strip()))
    if not any(results):
        outcome.gaps.append("Stop strings: the server's greedy text is too short or too unsteady to hold one.")
    return any(results)


def _stops(pieces: list[str]) -> Iterator[tuple[str, str]]:
    """Early in the text, so that much would follow."""
    text = "".join(pieces)
    borders = list(accumulate(map(len, pieces[:-6])))
    spans = {"which is one token": pairwise(borders), "which spans two tokens": ((at - 1, at + 1) for at in borders)}
    for kind, places in spans.items():
        for start, end in places:
            stop = text[start:end]
            if start > 0 and stop.strip() and stop.isascii() and text.find(stop) == start:
                yield kind, stop
                break
