"""The haiku test, judged by whether the model could have written the reply, and not by the word in it."""

import math
import re
import string
from datetime import datetime

import numpy as np

from layerdiff.analysis.probe.greedy import hidden_penalties
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.spelling import Reading
from layerdiff.analysis.probe.subject import Prompt, Subject
from layerdiff.numerics.formats import Array
from layerdiff.numerics.sampling import Filters, penalise_repetition
from layerdiff.report.text import counted
from layerdiff.servers.server import Reply

FALSE_ALARM = 1e-4
CANNED_CHANCE = 1e-6
_TEMPERATURE = 0.7
_RIVAL_TEMPERATURES = (1.0, 1.5, 3.0)
_WRITTEN = 100
_FEWEST_TOKENS = 4
_MOST_FROM_A_GUESS = 4.0  # nats; a token that was inferred from text may not be the one that was drawn
_RIVALS, _UNUSUAL_SHARE = 2, 0.08
_SHOWN = 240
_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty")


def minute_word(minute: int) -> str:
    if minute < len(_SMALL):
        return _SMALL[minute]
    return _TENS[minute // 10 - 2] + (f"-{_SMALL[minute % 10]}" if minute % 10 else "")


def check_haiku(subject: Subject, explained: bool, fixed_seed: bool, outcome: Outcome) -> None:
    """`explained` says that a fault is known already which keeps the server's text from being the model's."""
    word = minute_word(datetime.now().minute)
    prompt, reply, nonce = _ask(subject, word)
    text = subject.spelling.decoded(reply.text).strip()
    uses = len(re.findall(rf"(?<![\w-]){word}(?![\w-])", text, re.IGNORECASE))
    shown = " / ".join(line.strip() for line in text.splitlines() if line.strip())
    said = f"“{shown[:_SHOWN]}{'…' * (len(shown) > _SHOWN)}”"
    has = f"has the word “{word}” {'once' if uses == 1 else f'{uses} times'}" if uses else f"lacks the word “{word}”"
    outcome.notes.append(f"The haiku {has}: {said}")

    evidence, chance, obstacle = _weigh(subject, prompt, reply)
    if evidence > -math.log(FALSE_ALARM) and not explained:
        evidence, chance, obstacle = _weigh(subject, prompt, reply, careful=True)
    # A broken model or sampler can write the same for any prompt too, but not with the right word in it.
    suspicious = uses or (evidence > -math.log(FALSE_ALARM) and not (explained or fixed_seed))
    if suspicious and chance < math.log(CANNED_CHANCE) and _is_canned(subject, reply, word, nonce):
        outcome.blame("sampling.canned", f"the haiku: with another word, nonce and seed it is the same text, {said}")
    elif obstacle:
        outcome.gaps.append(f"The haiku: {obstacle}.")
    elif evidence <= -math.log(FALSE_ALARM):
        outcome.checked += 1
    elif explained:
        outcome.checked += 1
        outcome.notes.append("The model could not have written that haiku, which the faults above account for.")
    else:
        outcome.unexplained(
            "The model could not have written the haiku",
            f"{said}: a draw this unlikely has a chance below 1e-{int(evidence / math.log(10))}",
            "look for a stub, for a fault of the sampler, or for one that needs a long reply (--length)",
        )


def _ask(subject: Subject, word: str) -> tuple[Prompt, Reply, str]:
    nonce = "".join(subject.random.choice(list(string.ascii_letters + string.digits), 8))
    prompt = subject.instruction(
        f'(nonce: {nonce})\nWrite a haiku about GPU computing that includes the word "{word}".'
    )
    count = max(min(_WRITTEN, subject.context - len(prompt.ids) - 1), 1)
    return prompt, subject.ask(prompt, count, filters=Filters(temperature=_TEMPERATURE), seed=subject.seed()), nonce


def _is_canned(subject: Subject, first: Reply, word: str, nonce: str) -> bool:
    other_word = "eleven" if word != "eleven" else "twelve"
    _, second, other_nonce = _ask(subject, other_word)
    pasted = re.compile("|".join((word, other_word, nonce, other_nonce)), re.IGNORECASE)
    return pasted.sub("", first.text) == pasted.sub("", second.text)


def _weigh(subject: Subject, prompt: Prompt, reply: Reply, careful: bool = False) -> tuple[float, float, str]:
    """The evidence against the model and the log of the reply's chance, both in nats, and what voids them, if anything.

    The evidence is the most that a bet on hotter versions of the model would ever have won. For draws from the model
    that bet is fair, so it reaches 1/a with a chance of at most a (Ville's inequality).
    """
    reading = subject.spelling.read(reply)
    ids = reading.ids
    if not ids:
        return 0.0, 0.0, "none of it could be read"
    prediction = subject.reference.predict_reply(prompt.ids, ids, subject.distance, careful)
    # Noise in the logits makes unlikely tokens likelier, on average.
    allowance = 2 * np.square(prediction.noise / _TEMPERATURE)
    results = []
    for penalty in hidden_penalties(subject):
        chances: Array = np.empty((len(ids), 1 + len(_RIVAL_TEMPERATURES)))
        for step, chosen in enumerate(ids):
            logits = penalise_repetition(prediction.logits[step], [*prompt.ids, *ids[:step]], penalty)
            scaled = (logits - logits.max()) / np.array([[_TEMPERATURE, *_RIVAL_TEMPERATURES]], np.float32).T
            chances[step] = scaled[:, chosen] - np.log(np.exp(scaled).sum(axis=1))
        gains = chances[:, 1:] - chances[:, :1] - allowance[:, None]
        wealth = np.cumsum(gains if reading.exact else np.minimum(gains, _MOST_FROM_A_GUESS), axis=0)
        evidence = float(np.logaddexp.reduce(wealth, axis=1).max()) - math.log(len(_RIVAL_TEMPERATURES))
        results.append((evidence, float(chances[:, 0].sum())))
        if evidence <= -math.log(FALSE_ALARM):
            break
    return *min(results), _obstacle(subject, prompt, reply, reading, prediction.logits)


def _obstacle(subject: Subject, prompt: Prompt, reply: Reply, reading: Reading, logits: Array) -> str:
    miscounted = subject.counts_trusted and reply.prompt_length not in (None, len(prompt.ids))
    if miscounted or not (subject.text_known or subject.server.takes_ids):
        return "which ids the server made of its prompt is not known"
    if len(reading.ids) < _FEWEST_TOKENS:
        return f"only {counted(len(reading.ids), 'token')} of it could be read"
    if reading.guessed:
        spelling = subject.spelling
        likely = np.argpartition(logits[1:], -_RIVALS)[:, -_RIVALS:].tolist()
        pairs = [[token, each] for token, row in zip(reading.ids, likely, strict=False) for each in row]
        readable = [pair for pair in pairs if not spelling.hidden(pair[1])] or pairs
        if np.mean([spelling.split(spelling.text(pair)) != pair for pair in readable]) > _UNUSUAL_SHARE:
            return "the server gives only its text, and this model often spells a text with other tokens than usual"
    return ""
