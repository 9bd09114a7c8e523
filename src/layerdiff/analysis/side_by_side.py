"""Judges independent parts of a trace in two threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.replay import Replay

_LAYERS_IN_A_PART = 4
_WORKERS = 2  # half of the work holds the interpreter's lock, so more would only wait for it


def judge_all(replay: Replay, done: Callable[[float], None]) -> dict[str, Comparison]:
    """Judge every captured node, calling `done` with the finished share. The result does not depend on the cores."""
    judged: list[str] = []

    def count(name: str) -> None:
        judged.append(name)
        done(len(judged) / len(replay.observed))

    parts = _independent_parts(replay)
    if len(parts) == 1:
        return replay.judge(parts[0], count)
    # Most of a replay is elementwise, and BLAS's own threads would idle through that.
    blas = ThreadpoolController().select(user_api="blas")
    threads = max((each["num_threads"] for each in blas.info()), default=_WORKERS)
    pool = ThreadPoolExecutor(min(_WORKERS, threads))
    with blas.limit(limits=max(threads // _WORKERS, 1)):
        try:
            # The last part holds the logits, and takes longest.
            results = list(pool.map(lambda names: replay.judge(names, count), parts[::-1]))
        finally:
            pool.shutdown(cancel_futures=True)
    return {name: part[name] for part in results[::-1] for name in part}


def _independent_parts(replay: Replay) -> list[list[str]]:
    """The captured nodes, cut every few layers, wherever a layer's whole output was captured."""
    parts: list[list[str]] = [[]]
    for name, observation in replay.observed.items():
        parts[-1].append(name)
        node = observation.node
        ends_part = node.role == "out" and (node.layer or 0) % _LAYERS_IN_A_PART == _LAYERS_IN_A_PART - 1
        if ends_part and observation.complete and len(observation.rows) == len(replay.run):
            parts.append([])
    return [part for part in parts if part] or [[]]
