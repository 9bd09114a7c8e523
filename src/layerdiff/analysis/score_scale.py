"""Recognises an engine that applies the score scale at another point, so that some values are off by a factor."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from layerdiff.analysis.conventions import KEY_ROLES, QUERY_ROLES, other_rope_layout
from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.replay import Replay
from layerdiff.graph.attention import Scores
from layerdiff.graph.node import Graph

_LOG2_E = math.log2(math.e)  # for a softmax by powers of two
_EARLY = ((1.0, 1.0), (0.5, 1.0), (1.0, _LOG2_E))
_FORMS = {QUERY_ROLES: _EARLY, KEY_ROLES: _EARLY, ("scores",): ((-1.0, 1.0), (0.0, _LOG2_E))}
"""The factors that each run of roles may carry, as a power of the scale and a constant."""


def without_moved_scale(replay: Replay, results: Mapping[str, Comparison], notes: list[str]) -> Replay | None:
    """The replay with those factors taken out of the captured values, if the engine makes up for them later."""
    graph, plain, first = replay.graph, replay, list[str]()
    for roles, forms in _FORMS.items():
        captured = [
            names for role in roles if (names := [name for name in graph.by_role.get(role, ()) if name in results])
        ]
        for index, (name, *_) in enumerate(captured):
            # Under a factor on Q or K, scores that agreed can hold one too.
            if (results[name].fails or first) and (form := _form_at(plain, name, forms)):
                carrying = chain.from_iterable(captured[index:])
                divided = {each: plain.observed[each].over(_factor(graph, each, form)) for each in carrying}
                plain = replace(plain, observed={**plain.observed, **divided})
                first.append(name)
                break
    if not first:
        return None
    # An engine that scales twice, or never, has the same values, and only what comes after them tells.
    role = "probs" if graph[first[-1]].role == "scores" else "scores"
    needs_proof = graph[first[0]].role == "scores"
    if later := next(iter(plain.frontier([f"layers.{graph[first[-1]].layer}.{role}"])), None):
        layouts = (plain.edited(changes).judge([later])[later] for changes in ({}, other_rope_layout(graph)))
        if not any(each.error < results[later].error / 2 or not (each.fails or needs_proof) for each in layouts):
            return None
    elif needs_proof:
        return None
    places = " and ".join(graph[name].role for name in first)
    notes.append(f"The score scale is applied at another point. Its factor was taken out of {places}.")
    return plain


def _factor(graph: Graph, name: str, form: tuple[float, float]) -> float:
    scores = graph.sibling(graph[name], "scores")
    return scores.operation.scale ** form[0] * form[1] if scores and isinstance(scores.operation, Scores) else math.nan


def _form_at(replay: Replay, name: str, forms: tuple[tuple[float, float], ...]) -> tuple[float, float] | None:
    """By the size of the values, which no other order or rotation of them changes."""
    observation = replay.observed[name]
    rows = observation.rows[:8]
    ((_, lanes),) = replay.evaluator.values({name: rows}, columns=observation.columns)
    counted = True if (judged := observation.judged(rows)) is None else judged
    factors = {each: _factor(replay.graph, name, each) for each in forms}
    with np.errstate(all="ignore"):
        theirs, ours = (np.linalg.norm(np.where(counted, each, 0)) for each in (observation.select(rows), lanes[0]))
        return next(
            (form for form, each in factors.items() if each != 1 and abs(theirs / ours / each - 1) < 0.02), None
        )
