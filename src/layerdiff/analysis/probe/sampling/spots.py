"""Finds short prompts after which the chances of the likeliest tokens are known."""

from dataclasses import dataclass

import numpy as np

from layerdiff.analysis.probe.sampling.shares import CUTS, Versions, enclose
from layerdiff.analysis.probe.subject import Prompt, Subject
from layerdiff.numerics.formats import Array
from layerdiff.numerics.sampling import log_softmax
from layerdiff.servers.server import CLAMPED

_STORY = "Once upon a time, a young man named Tom found a very old book in the city and he was"
_HEAD = 20
_MARGIN = 4.0  # in units of noise
_WRAPPED_SPOTS = 6


@dataclass(frozen=True)
class Spot:
    """A short prompt, and the likeliest tokens after it."""

    prompt: Prompt
    ids: list[int]
    probabilities: Array
    margin: float
    """How far each log-probability may be off."""
    versions: Versions
    likely_versions: Versions
    """Within a third of the margin: enough to tell two orders apart, but not to find fault."""
    usable: Array
    """A mask over `CUTS`: those before which every token can be told from any other."""


def find_spots(subject: Subject, model_fits: bool) -> list[Spot]:
    """From the server's own log-probabilities if it gives them, so that a wrong forward pass does not matter."""
    gives_tops, wraps, words = subject.server.gives_tops, subject.encoding.wraps, _STORY.split()
    if not (gives_tops or model_fits):
        return []
    counts = np.linspace(2, len(words), _WRAPPED_SPOTS if wraps else len(words) - 1).round().astype(int)
    prompts = [subject.prompt(" ".join(words[:count])) for count in counts]
    longest = prompts[-1].ids
    whole = None if wraps else subject.reference.predict(longest, 0, subject.jitter, careful=True)
    spots = []
    for prompt in prompts:
        prediction, row = whole, len(prompt.ids) - 1
        if prediction is None or prompt.ids != longest[: row + 1]:
            prediction, row = subject.reference.predict(prompt.ids, row, subject.jitter), 0
        listed = subject.ask(prompt, top=True).tops[:1] if gives_tops else ()
        known = subject.spelling.read_tops(listed)
        # Tokens that share a name share an entry, which hides how many are likelier than the others.
        if known and len(known[0]) == len(listed[0]):
            ids, head = list(known[0])[:_HEAD], np.array(list(known[0].values())[:_HEAD])
        elif model_fits:
            values = log_softmax(prediction.logits[row])
            ids = np.argsort(-values)[:_HEAD].tolist()
            head = values[ids]
        else:
            continue
        named = any(isinstance(token, int) for top in listed for token, _ in top)
        spots.append(_spot(subject, prompt, ids, head, float(prediction.noise[row]), named))
    return [spot for spot in spots if spot]


def _spot(subject: Subject, prompt: Prompt, ids: list[int], head: Array, noise: float, named: bool) -> Spot | None:
    """`named` says that the server's replies will hold ids."""
    if len(ids) < 3 or not ((head > CLAMPED) & (head < 1)).all() or np.exp(head).sum() > 1.01:
        return None
    spelling = subject.spelling
    # A server may strip the space that starts a reply, and may penalise the prompt's tokens unasked.
    texts = [spelling.text([token]).strip() if not spelling.hidden(token) else "" for token in ids]
    seen = None if subject.server.promises_settings else np.isin(ids, prompt.ids)
    clear = [
        bool(text) and (named or texts.count(text) == 1) and not (seen is not None and seen[rank])
        for rank, text in enumerate(texts)
    ]
    usable = min([*clear, False].index(False), len(ids) - 1) >= CUTS
    if not usable.any():
        return None
    margin = _MARGIN * noise
    wide, narrow = (enclose(head, subject.model.vocabulary, each, seen) for each in (margin, margin / 3))
    return Spot(prompt, ids, np.exp(head), margin, wide, narrow, usable)
