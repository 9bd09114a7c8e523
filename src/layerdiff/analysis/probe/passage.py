"""Has the server read the default input and continue it, and collects all that it tells on the way."""

from dataclasses import dataclass

import numpy as np

from layerdiff.analysis.probe.spelling import BROKEN
from layerdiff.analysis.probe.subject import Prompt, Subject
from layerdiff.errors import InputError
from layerdiff.graph.run import spread_out
from layerdiff.inputs.default import default_run
from layerdiff.progress import Progress
from layerdiff.servers.server import Reply, Top

_STEPS = 16
_STEPS_WITHOUT_TOPS = 32
_CUTS = (8, 11, 15)  # tokens that are left to decode; more, where the model takes the text for finished
# The search for causes is cheapest on early positions. Each position costs a request that starts from nothing.
_EARLY_POSITIONS, _LATER_POSITIONS = 16, 6


@dataclass(frozen=True)
class Passage:
    prompt: Prompt
    reply: Reply
    """Greedy."""
    generated: list[int]
    tops: dict[int, dict[int, float]]
    """By position: the log-probabilities, by id, of the tokens that may follow."""


def passage_tokens(subject: Subject, length: int | None) -> list[int]:
    """Raises InputError where the server or the model has no room for them."""
    if length is not None and length + _STEPS_WITHOUT_TOPS > subject.context:
        raise InputError(
            f"--length is {length}, and a request holds at most {subject.context} tokens, of which the reply needs "
            f"{_STEPS_WITHOUT_TOPS}. Lower it, or give the server a longer context."
        )
    tokens: list[int] = default_run(subject.model, length).tokens.tolist()
    return tokens


def read_passage(subject: Subject, tokens: list[int], progress: Progress) -> Passage:
    server = subject.server
    steps = _STEPS if server.gives_tops else _STEPS_WITHOUT_TOPS
    for cut in _CUTS:
        text = subject.tokenizer.decode(tokens[: max(len(tokens) - cut, 2)])
        prompt = subject.prompt(text.rstrip(BROKEN) or "A")
        reply = subject.ask(prompt, steps, top=server.gives_tops, fresh=True)
        generated = subject.spelling.read(reply).ids
        if len(generated) >= _STEPS // 2:
            break
    last = len(prompt.ids) - 1
    # A request of its own, since an echo also puts the prompt into the reply's text.
    tops: dict[int, Top] = dict(
        enumerate(subject.ask(prompt, top=True, echo=True).prompt_tops if server.echoes else ())
    )
    if server.gives_tops and not tops:
        rows = np.arange(last)
        rows = np.union1d(rows[:_EARLY_POSITIONS], spread_out(rows[_EARLY_POSITIONS - 1 :], _LATER_POSITIONS + 2)[1:-1])
        for index, row in enumerate(rows.tolist()):
            progress("Asking for each position's log-probabilities", index / len(rows))
            if beginning := subject.beginning(prompt, row + 1):
                answer = subject.ask(beginning, top=True, fresh=True)
                if answer.tops and (not subject.counts_trusted or answer.prompt_length in (None, row + 1)):
                    tops[row] = answer.tops[0]
    # A step's log-probabilities can be judged only while the tokens before it are known.
    named = [subject.spelling.identify(token) for token in reply.tokens]
    known = next(
        (step for step, pair in enumerate(zip(named, generated, strict=False)) if pair[0] != pair[1]), len(generated)
    )
    tops |= {last + step: top for step, top in enumerate(reply.tops[: known + 1])}
    read = dict(zip(tops, subject.spelling.read_tops(list(tops.values())), strict=True))
    return Passage(prompt, reply, generated, read)
