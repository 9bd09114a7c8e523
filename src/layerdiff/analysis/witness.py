"""Compares the error of one failing node with imitations of rounding."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layerdiff.analysis.allowances import Allowance
from layerdiff.analysis.causes.trial import column_limit
from layerdiff.analysis.judge import Comparison, whitened
from layerdiff.analysis.replay import Replay
from layerdiff.analysis.resemblance import Resemblance, resemblances
from layerdiff.faults.definition import Edit
from layerdiff.faults.edits import within_scopes
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import Array

_DRAWN_ROWS = 128  # over all draws
_FEWEST_DRAWS = 4
_SIGNIFICANCE = 4.5  # standard errors
_LEAST_KEPT = 1 / 6
"""The share of a pattern that is left after many layers. The least difference changes which way later values round."""


def is_deep(region: Sequence[str]) -> bool:
    """Whether it holds more than two layers or so."""
    return len(region) > 40


class Witness:
    """At most `count` rows of a node."""

    def __init__(self, replay: Replay, name: str, failure: Comparison, count: int) -> None:
        self.replay, self.name, self.failure = replay, name, failure
        self.region = replay.region(name)
        self.deep = is_deep(self.region)
        rows = replay.observed[name].rows
        rows = rows[failure.bad_rows] if failure.bad_rows.mean() < 0.7 and failure.ratio > 12 else rows
        self.rows = rows[:count] if self.deep else spread_out(rows, count)
        self.columns = column_limit(replay, name, failure.bad_channels)

    def is_worth_trying(self, allowance: Allowance, thorough: bool) -> bool:
        """Imitating partial sums is slow, so it is tried only on errors of the size that they make."""
        looser, current = allowance.precision, self.replay.precision
        if looser.at("partial_sum") == current.at("partial_sum") and looser.tile == current.tile:
            return True
        return self.failure.ratio < 12 and (len(self.region) < 4 or (thorough and (not self.deep or looser.tile >= 32)))

    def shown(self, options: Sequence[Allowance]) -> Allowance | None:
        """The one whose pattern the error holds most clearly, if it holds any."""
        # An imitation also holds the rounding that is allowed already, so what it explains must be more than that.
        size = np.median(self.failure.row_ratios[np.searchsorted(self.replay.observed[self.name].rows, self.rows)])
        found = [
            (each.correlation, allowance)
            for allowance, compared in self._compare(options)
            for each in compared
            if each.significance > _SIGNIFICANCE and each.correlation * size > 1
        ]
        return max(found, key=lambda each: each[0])[1] if found else None

    def refutes(self, allowance: Allowance) -> bool:
        """Whether the error lacks a pattern that would have shown."""
        return all(
            max(each.significance for each in compared) + 2 < _LEAST_KEPT * max(each.power for each in compared)
            for _, compared in self._compare([allowance])
        )

    def _compare(self, options: Sequence[Allowance]) -> list[tuple[Allowance, list[Resemblance]]]:
        """For each of those whose effect is of about the error's size, how much the error resembles its imitations."""
        error, effects = self._effects([edit for each in options for edit in each.imitations])
        groups = np.split(effects, np.cumsum([len(each.imitations) for each in options], dtype=int))
        return [
            (allowance, self._resemblances(allowance, error, own))
            for allowance, own in zip(options, groups, strict=False)
            if any(0.1 < np.median(np.linalg.norm(each, axis=1) / np.linalg.norm(error, axis=1)) < 4 for each in own)
        ]

    def _effects(self, imitations: Sequence[Edit]) -> tuple[Array, Array]:
        """The error `[rows, columns]`, and what each imitation adds to the right values."""
        graph, observation = self.replay.graph, self.replay.observed[self.name]
        variants = [
            {name: node for name in self.region if (node := within_scopes(each, graph[name]))} for each in imitations
        ]
        ((_, values),) = self.replay.evaluator.variants({self.name: self.rows}, [{}, *variants], self.columns)
        observed, judged = observation.select(self.rows)[:, : self.columns], observation.judged(self.rows)
        values = np.concatenate([observed[None], values[..., : observed.shape[1]]])
        effects = whitened(values[1], values, np.ones(())).astype(np.float64) * (1 if judged is None else judged)
        return effects[0], effects[2:]

    def _resemblances(self, allowance: Allowance, error: Array, effects: Array) -> list[Resemblance]:
        replay, rows = replace(self.replay, precision=allowance.precision), self.rows
        if self.deep and replay.graph[self.name].width:  # earlier tokens are computed anyway, and spare many draws
            rows = np.union1d(rows, spread_out(np.arange(rows[-1] + 1), _DRAWN_ROWS // _FEWEST_DRAWS))
        samples = max(math.ceil(_DRAWN_ROWS / len(rows)), _FEWEST_DRAWS)
        draws, spread = replay.draws(self.name, rows, samples, self.columns)
        places = np.searchsorted(rows, self.rows)
        judged = replay.observed[self.name].judged(rows)
        draws = np.nan_to_num(draws / spread, posinf=0, neginf=0) * (1 if judged is None else judged)
        return resemblances(error / spread[places], effects / spread[places], draws.astype(np.float64), places)
