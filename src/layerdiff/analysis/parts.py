"""Cuts a trace into parts that can be judged independently."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.replay import Replay
from layerdiff.analysis.workers import run_tasks

_LAYERS_IN_A_PART = 2


def judge_all(replay: Replay, cluster: str | None, done: Callable[[float], None]) -> dict[str, Comparison]:
    """Judge every captured node, calling `done` with the finished share."""
    parts = _independent_parts(replay)
    if len(parts) == 1 and not cluster:
        order = replay.graph.order
        return replay.judge(parts[0], lambda name: done(order[name] / len(order)))
    # The last part holds the logits, and takes longest.
    results = run_tasks([partial(_cut_to(replay, names).judge, names) for names in parts[::-1]], cluster, done)
    return {name: part[name] for part in results[::-1] for name in part}


def _independent_parts(replay: Replay) -> list[list[str]]:
    """The captured nodes, cut every few layers, wherever a layer's whole output was captured."""
    parts: list[list[str]] = [[]]
    for name, observation in replay.observed.items():
        parts[-1].append(name)
        node = observation.node
        ends_part = node.role == "out" and (node.layer or 0) % _LAYERS_IN_A_PART == _LAYERS_IN_A_PART - 1
        if ends_part and observation.covers(replay.run.positions):
            parts.append([])
    return [part for part in parts if part] or [[]]


def _cut_to(replay: Replay, names: list[str]) -> Replay:
    """With only the captured values that judging `names` can read."""
    observed, reached, waiting = replay.observed, set(names), list(names)
    own = set(names)
    while waiting:
        name = waiting.pop()
        pin = observed.get(name)
        if name in own or not (pin and pin.covers(replay.run.positions)):
            sources = set(replay.graph[name].inputs) - reached
            reached |= sources
            waiting += sources
    return replace(replay, observed={name: each for name, each in observed.items() if name in reached})
