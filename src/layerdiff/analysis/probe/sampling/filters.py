"""Checks the temperature and each filter by itself."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.sampling.draws import LOOKS, REFUTED, UNLIKELY, Draws, Hypothesis, best_design
from layerdiff.analysis.probe.sampling.shares import ORDER
from layerdiff.analysis.probe.sampling.spots import Spot
from layerdiff.analysis.probe.subject import Subject
from layerdiff.faults.described import DESCRIBED
from layerdiff.numerics.sampling import Filters
from layerdiff.servers.server import EXTENSIONS, GREEDY

_PLAIN, _GREEDY = Hypothesis(Filters()), Hypothesis(GREEDY)
_EDGES = {"temperature": 0.0, "top_k": 1, "top_p": 0.001, "min_p": 0.99}
_LOG_THE_SAMPLER = "log the probabilities that the sampler draws from, for this request"


def values_of(name: str, spot: Spot) -> list[float]:
    """Values of a setting that are worth sending. Those of a filter cut midway between two of the likeliest tokens."""
    likely = spot.probabilities[:9]
    kept = [count for count in (1, 2, 3, 4, 8) if count < len(likely)]
    values: dict[str, Sequence[Any]] = {
        "temperature": [0.15, 0.3, 0.5],
        "top_k": kept,
        "top_p": [likely[0] / 5, *(likely[:count].sum() - likely[count - 1] / 2 for count in kept)],
        "min_p": [0.95, *(np.sqrt(likely[count - 1] * likely[count]) / likely[0] for count in kept)],
    }
    return [each if name == "top_k" else float(f"{each:.3g}") for each in values[name]]


def check_plain_draws(subject: Subject, spots: list[Spot], outcome: Outcome) -> Draws | None:
    """The draws at temperature 1 with no filter, if they are right. No other experiment means anything without."""
    design = best_design(spots, lambda spot: [(_PLAIN, _GREEDY)])
    if design is None:
        outcome.gaps.append("Temperature, the filters and the seed: the model leaves too little to chance.")
        return None
    draws = _settle(subject, *design)
    if draws.p_value(_PLAIN) >= REFUTED:
        return draws
    evidence = draws.describe(_PLAIN)
    if not draws.held_still():
        outcome.gaps.append("Temperature, the filters and the seed: the server's probabilities do not hold still.")
        return None
    if len(set(draws.tokens)) > 1:
        outcome.unexplained("Draws do not follow the model's probabilities", evidence, _LOG_THE_SAMPLER)
    else:
        # One seed for all requests can land on the likeliest token too, but not for many tokens of a hot text.
        texts = {subject.ask(draws.spot.prompt, 8, filters=Filters(temperature=each)).text for each in (0.0, 2.0)}
        outcome.blame("sampling.always_greedy" if len(texts) == 1 else "sampling.seed_ignored", evidence)
    outcome.gaps.append("The filters and their order, since plain draws are wrong already.")
    return None


def check_filters(subject: Subject, spots: list[Spot], outcome: Outcome) -> list[str]:
    """Returns the settings that have their effect."""
    working = []
    for name in ORDER:
        if name in EXTENSIONS - subject.server.settings:
            continue
        # A setting that leaves more than one token shows more: that it does not cut too deep.
        design = best_design(spots, partial(_against_none, name), bonus=_GREEDY)
        shown = _check(subject, design, name, outcome)
        if shown is None:
            outcome.gaps.append(f"{name}: at this noise, {LOOKS[-1]} draws cannot show whether it has its effect.")
        elif shown and _check(subject, best_design(spots, partial(_at_its_edge, name)), name, outcome) is not False:
            working.append(name)
    return working


def _with(name: str, value: float) -> Hypothesis:
    settings: dict[str, Any] = {name: value}
    return Hypothesis(Filters(**settings))


def _against_none(name: str, spot: Spot) -> list[tuple[Hypothesis, Hypothesis]]:
    return [(_with(name, value), _PLAIN) for value in values_of(name, spot)]


def _at_its_edge(name: str, spot: Spot) -> list[tuple[Hypothesis, Hypothesis]]:
    """A value that leaves only the likeliest token, against a sampler that keeps one more."""
    return [(_with(name, _EDGES[name]), _with("top_k", 2))]


def _check(
    subject: Subject, design: tuple[Spot, Hypothesis, Hypothesis] | None, name: str, outcome: Outcome
) -> bool | None:
    """Whether the setting has its effect. None if the draws show neither."""
    if design is None:
        return None
    draws, (_, right, rival) = _settle(subject, *design), design
    if draws.p_value(right) >= REFUTED:
        return True if draws.p_value(rival) < UNLIKELY else None
    if not draws.held_still():
        return None
    ignored = f"sampling.{name}_ignored"
    if rival is _PLAIN and draws.p_value(rival) >= UNLIKELY and not _acts_at_its_edge(draws, name):
        outcome.blame(ignored, draws.describe(right))
    else:
        next_step = f"the model needs {DESCRIBED[ignored].needs}: {_LOG_THE_SAMPLER}"
        outcome.unexplained(f"{name} has another effect than it should", draws.describe(right), next_step)
    return False


def _acts_at_its_edge(draws: Draws, name: str) -> bool:
    """A filter that cuts far too little, as min-p does on logits, is wrong but not ignored."""
    if name == "temperature":  # 0 has a path of its own in every sampler
        return False
    edge = Draws(draws.subject, draws.spot, _with(name, _EDGES[name]).filters)
    edge.extend(LOOKS[2])
    return edge.p_value(_PLAIN) < UNLIKELY


def _settle(subject: Subject, spot: Spot, right: Hypothesis, rival: Hypothesis) -> Draws:
    """Draw until the server is shown faulty, or the rival is ruled out while the right one stands firm."""
    draws = Draws(subject, spot, right.filters)
    for count in LOOKS:
        draws.extend(count)
        own = draws.p_value(right)
        if own < REFUTED or (count > LOOKS[0] and own > 0.02 and draws.p_value(rival) < UNLIKELY):
            break
    return draws
