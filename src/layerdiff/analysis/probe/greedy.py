"""Judges text that a server calls greedy. It needs no log-probabilities, so it works on every API."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff.analysis.judge import LINE_LIMIT
from layerdiff.analysis.probe.reference import Prediction
from layerdiff.analysis.probe.spelling import Reading
from layerdiff.analysis.probe.subject import Subject
from layerdiff.numerics.formats import Array
from layerdiff.numerics.precision import Precision
from layerdiff.numerics.sampling import penalise_repetition
from layerdiff.servers.server import Reply

_RESPELLINGS = 3
_MOST_RIVALS = 16
_CLEAR_EXCESS = 4.0  # no text is this much noisier than usual
_DEFAULT_PENALTIES = (1.0, 1.05, 1.1, 1.2, 1.3)

Adjust = Callable[[Array, Sequence[int]], Array]
"""Changes one step's logits, given the tokens that were generated before it."""


@dataclass(frozen=True)
class Fit:
    """How well a reply follows the likeliest tokens."""

    ids: list[int]
    prediction: Prediction
    steps: int
    """How many tokens were judged."""
    regret: float
    """The sum of what the chosen logits lack to the largest."""
    first_wrong: int | None = None
    evidence: str = ""
    excess: float = 0.0
    """The greatest lack, over what rounding explains."""

    @property
    def plausible(self) -> bool:
        return self.first_wrong is None


def hidden_penalties(subject: Subject) -> Sequence[float]:
    """A server with no known way to switch the repetition penalty off may apply any of these."""
    return (1.0,) if subject.server.promises_settings else _DEFAULT_PENALTIES


def judge_greedy(
    subject: Subject, prompt: list[int], reply: Reply, precision: Precision | None = None, adjust: Adjust | None = None
) -> Fit:
    """`prompt` holds the ids that the server is taken to have run."""
    reading, precision = subject.spelling.read(reply), precision or subject.distance
    for _ in range(_RESPELLINGS):
        for careful in (False, True):
            prediction = subject.reference.predict_reply(prompt, reading.ids, precision, careful)
            fit, respelt = _judge(subject, prompt, reading, prediction, adjust)
            if not 1 < fit.excess < _CLEAR_EXCESS:
                break
        if respelt is None:
            break
        reading = respelt
    return fit


def _judge(
    subject: Subject, prompt: list[int], reading: Reading, prediction: Prediction, adjust: Adjust | None
) -> tuple[Fit, Reading | None]:
    """Also gives another reading of the same text, if a likely token spells it where this one fails."""
    ids, spelling = reading.ids, subject.spelling
    regret, first_wrong, evidence, excess = 0.0, None, "", 0.0
    for step, chosen in enumerate(ids):
        logits = adjust(prediction.logits[step], ids[:step]) if adjust else prediction.logits[step]
        tolerance = LINE_LIMIT * prediction.noise[step]
        seen = [*prompt, *ids[:step]]
        versions = (penalise_repetition(logits, seen, each) for each in hidden_penalties(subject))
        lack = min(float(each.max() - each[chosen]) for each in versions)
        if not reading.exact and first_wrong is None:
            near = np.flatnonzero(logits >= logits.max() - tolerance)
            rivals = [int(each) for each in near[np.argsort(-logits[near])[:_MOST_RIVALS]]]
            if any(spelling.hidden(each) for each in rivals if each != chosen and each not in subject.endings):
                return Fit(ids, prediction, step, regret), None  # the server may have gone a way that no text shows
            if lack > tolerance and (respelt := _respelt(subject, ids, step, rivals)):
                return Fit(ids, prediction, step, regret), Reading(respelt, False)
        regret, excess = regret + lack, max(excess, lack / tolerance)
        if lack > tolerance and first_wrong is None:
            first_wrong, best = step, spelling.text([int(logits.argmax())])
            evidence = (
                f"position {len(seen)}: the server wrote {spelling.text([chosen])!r} where the model writes {best!r}, "
                f"whose logit is {lack:.2f} higher; rounding explains {tolerance:.2g}"
            )
    return Fit(ids, prediction, len(ids), regret, first_wrong, evidence, excess), None


def _respelt(subject: Subject, ids: list[int], step: int, rivals: list[int]) -> list[int] | None:
    spelling = subject.spelling
    rest = spelling.text(ids[step:])
    for rival in rivals:
        text = spelling.text([rival])
        # Servers drop the space that starts a reply, and its last token may be cut short.
        for written in filter(None, (text, text.removeprefix(" ") if step == 0 else "")):
            if rest.startswith(written):
                return [*ids[:step], rival, *spelling.split(rest[len(written) :])]
    return None
