"""Checks the repetition penalty, on greedy text that would repeat itself without it."""

from collections.abc import Sequence

from layerdiff.analysis.probe.greedy import Adjust, judge_greedy
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.subject import Subject
from layerdiff.numerics.formats import Array
from layerdiff.numerics.sampling import Filters, log_softmax, penalise_repetition

# Short, so that it fits any server's window of recent tokens.
_PROMPT = "a b a b a b a b"
_WRITTEN = 10
_PENALTIES = (2.0, 0.25)  # below 1 it rewards, which shows on a model that never repeats


def check_penalty(subject: Subject, model_fits: bool, outcome: Outcome) -> bool:
    prompt = subject.prompt(_PROMPT)
    plain = subject.ask(prompt, _WRITTEN)
    for penalty in _PENALTIES:
        reply = subject.ask(prompt, _WRITTEN, filters=Filters(penalty, 0.0))
        if not model_fits:
            if reply.text != plain.text:
                outcome.gaps.append("The size of the repetition penalty, which needs the model's own logits.")
                return True
            continue
        unpenalised = judge_greedy(subject, prompt.ids, reply)
        fits = (judge_greedy(subject, prompt.ids, reply, adjust=each) for each in _forms(prompt.ids, penalty))
        if any(fit.plausible for fit in fits):
            if not unpenalised.plausible:
                return True
            continue
        if unpenalised.plausible:
            evidence = f"penalty {penalty:g}: the greedy text is still {reply.text!r}"
            outcome.blame("sampling.repetition_penalty_ignored", evidence)
        else:
            evidence = f"penalty {penalty:g}: the greedy text is {reply.text!r}"
            next_step = "divide each seen token's positive logit by the penalty, and multiply a negative one, once"
            outcome.unexplained("The repetition penalty has another effect than it should", evidence, next_step)
        return False
    outcome.gaps.append("The repetition penalty: it could not be made to show in the server's text.")
    return False


def _forms(prompt: list[int], penalty: float) -> list[Adjust]:
    """Servers differ in whether the prompt counts as seen, and in whether they penalise logits or their log-softmax."""

    def form(before: Sequence[int], normalised: bool) -> Adjust:
        def adjust(logits: Array, written: Sequence[int]) -> Array:
            return penalise_repetition(log_softmax(logits) if normalised else logits, [*before, *written], penalty)

        return adjust

    return [form(before, normalised) for normalised in (False, True) for before in (prompt, [])]
