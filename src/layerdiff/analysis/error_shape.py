"""Describes an error in words: where it is, and how it behaves."""

import numpy as np

from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.replay import Replay
from layerdiff.faults.wording import counted
from layerdiff.graph.run import Run, spread_out
from layerdiff.numerics.formats import Array


def describe_rows(bad: Array, captured: Array, run: Run) -> str:
    """Which of the `captured` rows the `bad` ones are."""
    later = captured[captured >= bad[0]]
    if len(bad) < 0.9 * len(later):
        prefill = captured[~run.decoding[captured]]
        return "only in prefill" if np.array_equal(bad, prefill) else f"at {counted('position', bad)}"
    if bad[0] == captured[0]:
        return "at every position"
    if run.decoding[later].all() and not run.decoding[captured[captured < bad[0]]].any():
        return f"only in decode (from position {bad[0]} on)"
    return f"from position {bad[0]} on"


def describe_error(replay: Replay, name: str, result: Comparison) -> str:
    observation, node = replay.observed[name], replay.graph[name]
    bad = observation.rows[result.bad_rows]
    places = [describe_rows(bad, observation.rows, replay.run)]
    channels = result.bad_channels
    if node.heads and len(channels) >= node.width:
        by_head = channels.reshape(node.heads, -1)
        heads, channels = by_head.sum(axis=1) > 0, by_head.sum(axis=0) > 0
        places.append("in every head" if heads.all() else f"in {counted('head', np.flatnonzero(heads))}")
    if node.width and channels.mean() < 0.8:
        places.append(f"in {counted('channel', np.flatnonzero(channels))}" + (" of a head" if node.heads else ""))
    rows = spread_out(bad, 32)
    ((_, expected),) = replay.evaluator.values({name: rows}, columns=observation.columns)
    observed, judged = observation.select(rows), observation.judged(rows)
    columns = np.ones(observed.shape, bool) if judged is None else judged
    with np.errstate(all="ignore"):
        wrong, right = (
            np.where(columns, each, 0)[:, result.bad_channels].astype(np.float64)
            for each in (observed, expected[0, :, : observation.columns])
        )
        return f"{_behaviour(wrong, right, rows)}; {', '.join(places)}"


def _behaviour(observed: Array, expected: Array, rows: Array) -> str:
    if not np.isfinite(observed).all():
        return "NaN or infinite, from finite inputs"
    if not observed.any():
        return "zeros"
    error = observed - expected
    energy = np.square(error).sum()
    factor = (observed * expected).sum() / np.square(expected).sum()
    if np.square(observed - factor * expected).sum() < 0.2 * energy and abs(factor) > 0.05:
        return f"proportional to the right value (about {factor:.3g} times it)"
    if len(rows) > 3:
        if np.square(error - error.mean(axis=0)).sum() < 0.2 * energy:
            return "nearly the same error for every token"
        for axis, noun in enumerate(("channel", "token")):
            factors = (observed * expected).sum(axis=axis, keepdims=True) / np.square(expected).sum(
                axis=axis, keepdims=True
            )
            if np.nansum(np.square(observed - factors * expected)) < 0.1 * energy and min(observed.shape) > 3:
                return f"proportional to the right value, with another factor for each {noun}"
        sizes = np.linalg.norm(error, axis=1) / np.linalg.norm(expected, axis=1)
        third = len(sizes) // 3
        if np.median(sizes[-third:]) > 2 * np.median(sizes[:third]):
            return "growing with the position"
    cosine = (observed * expected).sum() / np.linalg.norm(observed) / np.linalg.norm(expected)
    return "unrelated to the right value" if abs(cosine) < 0.3 else "irregular, of even size"
