"""Judges a server's numbers. Its top log-probabilities are a sparse trace, for the ordinary check and search."""

from dataclasses import dataclass, replace

import numpy as np

from layerdiff.analysis.check import Examination, examine
from layerdiff.analysis.other_weights import OtherWeights
from layerdiff.analysis.probe.greedy import judge_greedy
from layerdiff.analysis.probe.identity import named_as_quantised, weights_differ
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.passage import Passage
from layerdiff.analysis.probe.reference import with_other_weights, with_quantised_cache
from layerdiff.analysis.probe.subject import Prompt, Subject
from layerdiff.graph.node import Context, Graph, Node, Operation
from layerdiff.numerics.formats import Array
from layerdiff.progress import Progress
from layerdiff.report.text import counted
from layerdiff.servers.server import CLAMPED
from layerdiff.trace.trace import Record, Trace

NODE = "top_logprobs"
_FEWEST_COLUMNS = 3
_FEWEST_STEPS, _ENOUGH_STEPS = 8, 64
_OPENINGS = ("A list of the planets, with their moons:", "def sort(items):", "Dear Sir, I am writing to you about")
_PASS_THE_FILE = "Pass the file that the server loaded as --model."


@dataclass(frozen=True, eq=False)
class LogProbabilities(Operation):
    """The log-softmax of the logits, at the few ids of each row that the server reported."""

    ids: Array
    """`[tokens, columns]`"""

    def apply(self, context: Context, *inputs: Array) -> Array:
        logits = inputs[0]
        largest = logits.max(axis=-1, keepdims=True)
        weights = logits - largest
        total = context.rounding.positive_sum(np.exp(weights, out=weights))
        result: Array = np.take_along_axis(logits, self.ids[None, context.rows], axis=-1) - largest - np.log(total)
        return result


def check_numbers(
    subject: Subject, passage: Passage, budget: float | None, outcome: Outcome, progress: Progress
) -> Examination | None:
    """Sets `subject.other_weights` where the server looks quantised. The result is None without log-probabilities."""
    if subject.other_weights:
        outcome.doubts.append(
            f"The numbers: the server's weights are of another type than the model's. {_PASS_THE_FILE}"
        )
        return None
    table = _table(passage)
    if table is None:
        _check_text(subject, passage, outcome)
        return None
    rows, ids, values = table
    graph = Graph([*subject.model.graph, Node(NODE, LogProbabilities(ids), ("logits",), ids.shape[1])])
    record = Record.holding(NODE, values, positions=tuple(rows), step=_last_digit(values))
    decoded = passage.generated[: len(ids) - len(passage.prompt.ids)]
    trace = Trace(subject.server.connection.root, [record], [passage.prompt.ids, *([token] for token in decoded)])
    model = replace(subject.model, graph=graph)
    try:
        examination = examine(trace, model, rounding=subject.precision, budget=budget, progress=progress)
    except OtherWeights:
        _suspect_quantisation(subject, "rounding the weights reproduces much of their error", outcome)
        return None
    report, same_file = examination.report, weights_differ(subject.server, subject.model) is False
    outcome.checked += len(rows)
    outcome.notes += report.notes
    unproven = report.findings and not any(
        cause.status != "partial" for each in report.findings for cause in each.causes
    )
    if report.verdict == "inconclusive":
        subject.other_weights = True
        outcome.doubts.append(report.gaps[0])
    elif unproven and _like_quantisation(subject, examination, same_file):
        evidence = "they are off by as much and as evenly as that makes them, and no fault was found that explains it"
        _suspect_quantisation(subject, evidence, outcome, same_file)
        report.nodes[0].status = "unjudged"
    else:
        outcome.findings += [replace(each, source="server") for each in report.findings]
    unseen = [f"faults past position {rows[-1]} (--length)", f"faults smaller than the noise of {report.precision}"]
    unseen += ["decode"] * (not decoded) + ["most of prefill"] * (rows[0] == len(passage.prompt.ids) - 1)
    outcome.gaps.append(f"This input could not show: {', '.join(unseen)}.")
    return examination


def _table(passage: Passage) -> tuple[list[int], Array, Array] | None:
    """The positions that have enough log-probabilities, the ids `[tokens, columns]`, and `[positions, columns]`."""
    tops = {
        row: [(token, value) for token, value in top.items() if not value < CLAMPED]
        for row, top in sorted(passage.tops.items())
    }
    counts = [len(top) for top in tops.values() if len(top) >= _FEWEST_COLUMNS]
    if not counts:
        return None
    columns = int(np.quantile(counts, 0.1, method="lower"))
    rows = [row for row, top in tops.items() if len(top) >= columns]
    ids = np.zeros((max(rows[-1] + 1, len(passage.prompt.ids)), columns), np.int64)
    ids[rows] = [[token for token, _ in tops[row][:columns]] for row in rows]
    return rows, ids, np.array([[value for _, value in tops[row][:columns]] for row in rows], np.float32)


def _last_digit(values: Array) -> float:
    """Some servers round what they write."""
    return next((10.0**-digits for digits in range(1, 6) if np.allclose(values.round(digits), values, 2e-7, 0)), 0.0)


def _like_quantisation(subject: Subject, examination: Examination, same_file: bool) -> bool:
    """Quantised weights, or a quantised cache, spare no position. Most faults grow with it or skip the first."""
    replay = examination.reference
    looser = with_quantised_cache if same_file else with_other_weights
    own, loose = (
        replace(replay, precision=each).judge([NODE])[NODE] for each in (replay.precision, looser(replay.precision))
    )
    even = np.quantile(own.row_ratios, 0.1) > own.ratio / 8
    return not loose.fails and bool(even or named_as_quantised(subject.server, subject.model))


def _suspect_quantisation(subject: Subject, evidence: str, outcome: Outcome, same_file: bool = False) -> None:
    subject.other_weights = True
    advice = "Probe it with an unquantised KV cache." if same_file else _PASS_THE_FILE
    outcome.doubts.append(f"The numbers, since the server seems to be quantised in another way: {evidence}. {advice}")


def _check_text(subject: Subject, passage: Passage, outcome: Outcome) -> None:
    """Without log-probabilities. A reply may end early, so other prompts make up for it."""
    prompt, reply, reach = passage.prompt, passage.reply, 0
    for text in (*_OPENINGS, None):
        fit = judge_greedy(subject, prompt.ids, reply)
        outcome.checked += fit.steps
        reach = max(reach, (len(prompt.ids) + fit.steps - 2) * bool(fit.steps))
        if text is None or not fit.plausible or outcome.checked >= _ENOUGH_STEPS:
            break
        prompt = subject.prompt(text)
        reply = subject.ask(prompt, _ENOUGH_STEPS // 2)
    outcome.gaps.append(
        f"Small faults, causes, and positions past {reach} (--length): the server gives no log-probabilities, so only "
        "its greedy text was judged."
    )
    if fit.plausible:
        if outcome.checked < _FEWEST_STEPS:
            outcome.doubts.append(
                f"The numbers: only {counted(outcome.checked, 'token')} of the replies could be read."
            )
    elif _follows_seed(subject, prompt):
        outcome.blame("sampling.temperature_ignored", "temperature 0: each seed gives another text")
    elif judge_greedy(subject, prompt.ids, reply, with_other_weights(subject.precision)).plausible:
        _suspect_quantisation(subject, f"its greedy text is only a little off, at {fit.evidence}", outcome)
    else:
        advice = "check that --model is the server's; then turn log-probabilities on, or record a trace, for the cause"
        outcome.unexplained("The greedy text is not the model's", fit.evidence, advice)


def _follows_seed(subject: Subject, prompt: Prompt) -> bool:
    seeds = [subject.seed() for _ in range(3)]
    texts = [subject.ask(prompt, _FEWEST_STEPS, seed=seed).text for seed in (*seeds, seeds[0])]
    return len(set(texts)) == len(seeds) and texts[0] == texts[-1]
