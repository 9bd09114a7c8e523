"""Audits a conversion: settings, weights and tokenizer, and what the converted weights cost in the output."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from layerdiff.analysis.audit.findings import file_finding, read_off
from layerdiff.analysis.audit.pairing import Pair, are_related, pair_tensors
from layerdiff.analysis.audit.settings import compare_settings
from layerdiff.analysis.audit.tensors import Comparison
from layerdiff.analysis.audit.tokens import compare_tokenizers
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


def audit_conversion(
    converted: Model, original: Model, run: Run, runnable: bool, cluster: str | None, progress: Progress
) -> Report:
    """`runnable` says whether the converted weights fit their own config."""
    pairs = pair_tensors(converted, original)
    if not are_related(pairs):
        raise InputError(
            f"{converted.name} is not a conversion of {original.name}: most of their tensors differ in size. "
            "Pass as --original the model that it was made from."
        )
    progress("Comparing the tokenizers", 0)
    tokens = compare_tokenizers(converted, original)
    settings = compare_settings(converted, original)
    weights = WeightAudit(converted, original, pairs)
    run = _shared_part(run, converted, original)
    runs = runnable and len(run) > 0 and converted.graph.nodes.keys() == original.graph.nodes.keys()
    logits = _measure(weights, run if runs else None, cluster, progress)
    findings = [*settings, *_short_tables(converted, original), *weights.findings(), *tokens.findings]
    if not runnable and not findings:
        raise InputError(f"The weights of {converted.name} do not fit its config. Convert the model again.")

    report = Report(
        "diverges" if findings else "agrees",
        f"{counted(len(weights.compared), 'weight')}, config{'' if tokens.gaps else ' and tokenizer'} compared with "
        f"{original.name}",
        findings,
        gaps=tokens.gaps,
        model=converted.name,
        tokens=run.tokens.tolist() if runs else [],
    )
    if logits:
        faulty = any(finding not in tokens.findings for finding in findings)
        found, needed = (each[:, : min(converted.vocabulary, original.vocabulary)] for each in logits)
        report.notes.append(_cost(impact_of(needed, found), len(run), faulty))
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
    return results[: len(runs)]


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
    if (converted.longest_input or 0) < (original.longest_input or 0):
        does = f"has {converted.longest_input} of the {original.longest_input} positions"
        cause = read_off("weight_layout.shape", does, "a row for each position", "keep the whole table")
        yield file_finding(f"The position embedding {does}", cause, ["embed"])


def _cost(impact: Impact, length: int, faulty: bool) -> str:
    return (
        f"Cost of the conversion{', its faults included' if faulty else ''}: KL divergence "
        f"{figure(impact.kl_divergence)} from the original, same top token at {impact.top1_agreement:.0%} of "
        f"{counted(length, 'position')}."
    )


def _losses(compared: list[tuple[Pair, Comparison]]) -> list[str]:
    """Among the weights that agree, those that lose most."""
    if all(result.error <= FLOAT32.spread for _, result in compared):
        return ["No weight loses anything."]
    lossy = sorted(
        (each for each in compared if each[1].agrees and each[1].error > FLOAT32.spread),
        key=lambda each: -each[1].error,
    )
    named = [f"{pair.name} {figure(100 * result.error)}% ({pair.types[0]})" for pair, result in lossy[:_LOSSIEST]]
    return [f"Weights that lose most, as their types should: {', '.join(named)}."] if named else []
