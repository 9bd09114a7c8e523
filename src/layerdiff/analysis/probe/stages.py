"""Runs the stages of a probe, each allowing for what the earlier ones found, and makes one report of them."""

from dataclasses import dataclass, replace

from layerdiff.analysis.check import KEPT_WEIGHTS, Examination
from layerdiff.analysis.probe.chats import check_chat_by_text, check_chats
from layerdiff.analysis.probe.decoding import check_decoding
from layerdiff.analysis.probe.haiku import check_haiku
from layerdiff.analysis.probe.identity import refuse_other_model, weights_differ
from layerdiff.analysis.probe.numbers import check_numbers
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.passage import Passage, passage_tokens, read_passage
from layerdiff.analysis.probe.reference import with_quantised_kernels
from layerdiff.analysis.probe.sampling import check_sampling
from layerdiff.analysis.probe.state import EARLIER, judge_state, repeat_requests
from layerdiff.analysis.probe.subject import Subject
from layerdiff.analysis.probe.tokens import check_tokens, settle_endpoint
from layerdiff.finding import Report, Verdict
from layerdiff.progress import Progress
from layerdiff.report.text import counted

_STAGES = ("tokens", "numbers", "state", "sampling", "haiku")


@dataclass(frozen=True)
class Probe:
    report: Report
    conclusive: bool
    """Whether it would agree without its findings."""
    examination: Examination | None
    """Of the log-probabilities, if there were any."""


def probe_server(subject: Subject, length: int | None, budget: float | None, progress: Progress) -> Probe:
    server, model = subject.server, subject.model
    refuse_other_model(server, model)
    subject.other_weights = bool(weights_differ(server, model))
    ids = passage_tokens(subject, length)
    outcomes = {name: Outcome() for name in _STAGES}
    tokens, numbers, state, sampling, haiku = outcomes.values()
    with model.store.keeping(KEPT_WEIGHTS):
        progress("Checking the tokens", 0.0)
        settle_endpoint(subject, tokens)
        check_decoding(subject, tokens)
        check_tokens(subject, tokens)
        shows_chats = check_chats(subject, tokens)
        passage = read_passage(subject, ids, progress)
        examination = _check_numbers_and_state(subject, passage, budget, numbers, state, progress)
        if numbers.passed and not shows_chats:
            check_chat_by_text(subject, tokens)
        progress("Checking the sampler", 0.6)
        if state.findings:
            sampling.gaps.append("Sampling: the server's probabilities do not hold still.")
        else:
            check_sampling(subject, numbers.passed, sampling)
        progress("Asking for a haiku", 0.9)
        explained = not (numbers.passed or numbers.doubts) or bool(state.findings) or _spoils_text(sampling)
        check_haiku(subject, explained, sampling.has("sampling.seed_ignored"), haiku)
    if subject.overrun:
        sampling.blame("sampling.length_ignored", subject.overrun)
    return Probe(_report(subject, outcomes, examination), not numbers.doubts, examination)


def _check_numbers_and_state(
    subject: Subject, passage: Passage, budget: float | None, numbers: Outcome, state: Outcome, progress: Progress
) -> Examination | None:
    """A server that keeps state gives wrong numbers too, and one with other weights is noisier than the model."""
    progress("Repeating requests", 0.3)
    repeats = repeat_requests(subject, state)
    strict = judge_state(subject, repeats, subject.jitter)
    lenient = judge_state(subject, repeats, with_quantised_kernels(subject.precision)) if strict.findings else strict
    examination = None
    if not (subject.text_known or subject.server.takes_ids):
        numbers.doubts.append("The numbers: the server takes no ids, and which ids it makes of a text is not known.")
    elif lenient.has(EARLIER):
        numbers.doubts.append("The numbers: they depend on earlier requests.")
    else:
        examination = check_numbers(subject, passage, budget, numbers, progress)
    found = strict if numbers.passed else lenient
    state.findings, state.checked = found.findings, found.checked
    return examination


def _spoils_text(sampling: Outcome) -> bool:
    return sampling.has("sampling.temperature_ignored") or any(not each.causes for each in sampling.findings)


def _report(subject: Subject, outcomes: dict[str, Outcome], examination: Examination | None) -> Report:
    server, stages = subject.server, outcomes.values()
    findings = [finding for each in stages for finding in each.findings]
    doubts = [doubt for each in stages for doubt in each.doubts]
    verdict: Verdict = "diverges" if findings else "inconclusive" if doubts else "agrees"
    compared = [name for name, each in outcomes.items() if each.findings or (each.checked and not each.doubts)]
    summary = [
        f"{', '.join(compared) or 'nothing'} checked",
        f"{counted(server.connection.requests, 'request')} over {server.api}",
    ]
    if "numbers" in compared:
        what = "log-probabilities" if examination else "greedy text"
        summary.insert(1, f"{what} at {counted(outcomes['numbers'].checked, 'position')}")
    base = examination.report if examination else Report(verdict, "", precision=str(subject.precision))
    return replace(
        base,
        verdict=verdict,
        summary=" · ".join(summary),
        findings=findings,
        notes=[note for each in stages for note in each.notes],
        gaps=[*doubts, *(gap for each in stages for gap in each.gaps)],
        model=subject.model.name,
        compared=compared,
    )
