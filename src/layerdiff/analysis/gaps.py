"""Says what a check did not cover."""

from collections.abc import Collection, Mapping

from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.replay import Replay
from layerdiff.graph.attention import Softmax
from layerdiff.graph.batch import BatchedRun
from layerdiff.graph.experts import Choose
from layerdiff.graph.rope import Rope
from layerdiff.report.text import figure

INPUT_GAP = "This input could not show"
"""How the gap begins that follows a report's doubts."""


def describe_run(replay: Replay) -> str:
    run = replay.run
    decoded = int(run.decoding.sum())
    tokens = f"{len(run)} token{'s' * (len(run) != 1)}"
    return f"{tokens} ({len(run) - decoded} prefill, {decoded} decode)" if decoded else tokens


def list_gaps(
    replay: Replay, results: Mapping[str, Comparison], left_out: list[str], unjudged: Collection[str]
) -> list[str]:
    gaps = [_input_gap(replay), *left_out]
    if unjudged:
        gaps.append(f"Not judged, because their inputs are spoilt and not captured in full: {some(list(unjudged))}.")
    if replay.observed:
        last = list(replay.observed)[-1]
        if last != "logits":
            gaps.append(f"Nothing after {last} was captured.")
    if cut := [name for name, each in replay.observed.items() if each.columns < each.node.width]:
        gaps.append(f"Only the first columns were captured of {some(cut)}.")
    if partial := [name for name, each in replay.observed.items() if len(each.rows) < len(replay.run)]:
        gaps.append(f"Only some tokens were captured of {some(partial)}.")
    return gaps + _tie_gap(replay, results)


def _tie_gap(replay: Replay, results: Mapping[str, Comparison]) -> list[str]:
    choices = [node.name for node in replay.graph if isinstance(node.operation.core, Choose)]
    choices = [name for name in choices if name not in replay.observed]
    loosened = [name for name in replay.frontier(choices) if name in results]
    if not loosened:
        return []
    worst = max(loosened, key=lambda name: results[name].noise)
    return [
        "Tokens with a near tie between experts were judged loosely, since either choice is right. The noise is "
        f"{figure(100 * results[worst].noise)}% at {worst}; capturing {some(choices)} would tell the engine's choice."
    ]


def _input_gap(replay: Replay) -> str:
    run = replay.run
    last = max((int(each.rows[-1]) for each in replay.observed.values()), default=len(run) - 1)
    unseen = [f"faults past position {last}"]
    if last == 0:
        unseen.append("RoPE, positions, masks and the score scale (none matters at position 0)")
    if not run.calls[: last + 1].any():
        unseen.append("the KV cache and decode")
    elif not run.decoding[: last + 1].any():
        unseen.append("decode")
    elif (run.decoding | (run.calls == 0))[: last + 1].all():
        unseen.append("chunked prefill")
    windows = [each.window for node in replay.graph if isinstance(each := node.operation.core, Softmax) and each.window]
    if windows and max(windows) > last:
        unseen.append(f"the sliding window of {max(windows)}")
    ropes = (each for node in replay.graph if isinstance(each := node.operation.core, Rope) and each.long_divisors)
    if (rope := next(ropes, None)) and rope.short_length > last:
        unseen.append(f"LongRoPE's factors for more than {rope.short_length} tokens")
    if not isinstance(run, BatchedRun):
        unseen.append("batching")
    return f"{INPUT_GAP}: {', '.join(unseen)}."


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
