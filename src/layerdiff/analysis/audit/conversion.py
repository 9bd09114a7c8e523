"""Audits a conversion: settings, weights and tokenizer, and what the converted weights cost in the output."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from layerdiff.analysis.audit.findings import file_finding, read_off
from layerdiff.analysis.audit.pairing import Pair, are_related, pair_tensors
from layerdiff.analysis.audit.settings import compare_settings
from layerdiff.analysis.audit.tensors import Comparison
from layerdiff.analysis.audit.tokens import compare_tokenizers
from layerdiff.analysis.audit.traced_settings import differing_settings, doubts, unlike_roles
from layerdiff.analysis.audit.weights import WeightAudit, compare_pairs
from layerdiff.analysis.impact import impact_of
from layerdiff.analysis.workers import run_tasks
from layerdiff.errors import InputError
from layerdiff.finding import Finding, Impact, Report
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.models.vocabulary import read_vocabulary
from layerdiff.numerics.formats import FLOAT32, Array
from layerdiff.progress import Progress
from layerdiff.report.text import counted, figure

_MOST_TOKENS = 256
_LOSSIEST = 3
_OTHER_LOGITS = 0.01  # relative; float32 sums in another order stay far below it


def audit_conversion(
    converted: Model, original: Model, run: Run, runnable: bool, cluster: str | None, progress: Progress
) -> Report:
    """`runnable` says whether the converted weights fit their own config."""
    run, traced = _shared_part(run, converted, original), [each for each in (converted, original) if each.traced]
    if traced and cluster:
        raise InputError(
            f"transformers is the reference for {traced[0].name}, and runs only here. Leave out --cluster."
        )
    converted, original = converted.for_length(len(run)), original.for_length(len(run))
    pairs = pair_tensors(converted, original)
    if not are_related(pairs):
        raise InputError(
            f"{converted.name} is not a conversion of {original.name}: most of their tensors differ in size. "
            "Pass as --original the model that it was made from."
        )
    progress("Comparing the tokenizers", 0)
    tokens = compare_tokenizers(converted, original)
    settings = compare_settings(converted, original, max(len(run), 1) if traced else None)
    weights = WeightAudit(converted, original, pairs)
    same_nodes = converted.graph.nodes.keys() == original.graph.nodes.keys()
    logits = _measure(weights, run if runnable and len(run) and (same_nodes or traced) else None, cluster, progress)
    faults = [*settings, *_short_tables(converted, original), *weights.findings()]
    if logits and not faults and _is_lossless(weights.compared) and not unlike_roles(converted, original):
        faults += _other_logits(logits[0], logits[1], differing_settings(converted, original))
    findings = [*faults, *tokens.findings]
    if not runnable and not findings:
        raise InputError(f"The weights of {converted.name} do not fit its config. Convert the model again.")

    unsettled = [] if faults else list(doubts(converted, original))
    report = Report(
        "diverges" if findings else "inconclusive" if unsettled else "agrees",
        f"{counted(len(weights.compared), 'weight')}, config{'' if tokens.gaps else ' and tokenizer'} compared with "
        f"{original.name}",
        findings,
        gaps=[*unsettled, *tokens.gaps],
        model=converted.name,
        tokens=run.tokens.tolist() if logits else [],
    )
    if len(traced) == 1:
        report.gaps.append(f"Settings that act only past {counted(len(run), 'token')}, such as a longer window.")
    if logits:
        report.notes.append(_cost(impact_of(logits[1], logits[0]), len(run), bool(faults)))
    else:
        report.gaps.append("The cost of the conversion in the output: the two models cannot be run side by side.")
    report.notes += _losses(weights.compared)
    return report


def _shared_part(run: Run, *models: Model) -> Run:
    """The start of the input, as far as both models can take it."""
    tokens = run.tokens[run.tokens < min(model.vocabulary for model in models)]
    longest = min(model.longest_input or _MOST_TOKENS for model in models)
    return Run.from_calls([tokens[: min(longest, _MOST_TOKENS)].tolist()])


def _measure(weights: WeightAudit, run: Run | None, cluster: str | None, progress: Progress) -> list[Array]:
    """Judge each weight. Returns both models' logits `[tokens, vocabulary]`, if there is a `run`."""
    graph, by_layer = weights.original.graph, defaultdict(list)
    for pair in weights.pairs:
        by_layer[graph[pair.nodes[0]].layer].append(pair)
    runs = [partial(_logits, model, run) for model in (weights.converted, weights.original) if run]
    tasks: list[Callable[[], Any]] = [*runs, *(partial(compare_pairs, pairs) for pairs in by_layer.values())]
    results = run_tasks(tasks, cluster, lambda share: progress("Comparing the weights", share))
    judged = zip(chain(*by_layer.values()), chain(*results[len(runs) :]), strict=True)
    for pair, comparison in sorted(judged, key=lambda each: graph.order[each[0].nodes[-1]]):
        weights.judge(pair, comparison)
    shared = min(weights.converted.vocabulary, weights.original.vocabulary)
    return [logits[:, :shared] for logits in results[: len(runs)]]


def _logits(model: Model, run: Run) -> Array:
    ((_, lanes),) = Evaluator(model.graph, model.store, run).values({"logits": run.positions})
    logits: Array = lanes[0]
    return logits


def _short_tables(converted: Model, original: Model) -> Iterator[Finding]:
    """A converter may trim rows that only pad the vocabulary, and no others."""
    if converted.vocabulary < original.vocabulary:
        vocabulary = read_vocabulary(original.files)
        needed = max(vocabulary.texts) + 1 if vocabulary else original.vocabulary
        if converted.vocabulary < needed:
            does = f"has rows for {converted.vocabulary:,} of the {needed:,} tokens"
            cause = read_off("weight_layout.shape", does, "a row for each token", "keep the whole table")
            yield file_finding(f"The embedding {does}", cause, ["embed", "logits"])
    theirs, ours = (model.graph["embed"].operation.weights().get("position_table") for model in (converted, original))
    if theirs and ours and theirs.shape[0] < ours.shape[0]:
        does = f"has {theirs.shape[0]} of the {ours.shape[0]} positions"
        cause = read_off("weight_layout.shape", does, "a row for each position", "keep the whole table")
        yield file_finding(f"The position embedding {does}", cause, ["embed"])


def _other_logits(found: Array, needed: Array, settings: str) -> Iterator[Finding]:
    """With the same weights, whatever moves the logits is a setting, even one that no graph shows."""
    errors = np.linalg.norm(found - needed, axis=1) / np.linalg.norm(needed, axis=1)
    if errors.max() > _OTHER_LOGITS:
        finding = file_finding("The weights are the original's, but the logits are not", None, ["logits"])
        finding.shape = f"error {figure(float(errors.max()))}, from position {np.argmax(errors > _OTHER_LOGITS)} on"
        finding.next_step = f"Compare the two configs{settings and f': {settings}'}."
        yield finding


def _is_lossless(compared: list[tuple[Pair, Comparison]]) -> bool:
    return all(result.error <= FLOAT32.spread for _, result in compared)


def _cost(impact: Impact, length: int, faulty: bool) -> str:
    return (
        f"Cost of the conversion{', its faults included' if faulty else ''}: KL divergence "
        f"{figure(impact.kl_divergence)} from the original, same top token at {impact.top1_agreement:.0%} of "
        f"{counted(length, 'position')}."
    )


def _losses(compared: list[tuple[Pair, Comparison]]) -> list[str]:
    """Among the weights that agree, those that lose most."""
    if _is_lossless(compared):
        return ["No weight loses anything."]
    lossy = sorted(
        (each for each in compared if each[1].agrees and each[1].error > FLOAT32.spread),
        key=lambda each: -each[1].error,
    )
    named = [f"{pair.name} {figure(100 * result.error)}% ({pair.types[0]})" for pair, result in lossy[:_LOSSIEST]]
    return [f"Weights that lose most, as their types should: {', '.join(named)}."] if named else []
