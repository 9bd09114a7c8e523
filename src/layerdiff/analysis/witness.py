"""Compares the error of one failing node with imitations of rounding."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layerdiff.analysis.allowances import Allowance
from layerdiff.analysis.causes.trial import column_limit
from layerdiff.analysis.judge import Comparison, compare, tally, whitened
from layerdiff.analysis.replay import Replay
from layerdiff.analysis.resemblance import Resemblance, resemblances
from layerdiff.faults.edits import within_scopes
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import Array

_DRAWN_ROWS = 128  # over all draws
_FEWEST_DRAWS = 4
_GLANCED_ROWS = 5
_SIGNIFICANCE = 4.5  # standard errors
_LEAST_KEPT = 1 / 6
"""The share of a pattern that is left after many layers. The least difference changes which way later values round."""


def is_deep(region: Sequence[str]) -> bool:
    """Whether it holds more than two layers or so."""
    return len(region) > 40


class Witness:
    """At most `count` rows of a node, out of those that `failure` was `measured` on: by default, all."""

    def __init__(
        self, replay: Replay, name: str, failure: Comparison, count: int, measured: Array | None = None
    ) -> None:
        self.replay, self.name, self.failure = replay, name, failure
        self.region = replay.region(name)
        self.deep = is_deep(self.region)
        rows = self._measured = replay.observed[name].rows if measured is None else measured
        rows = rows[failure.bad_rows] if failure.bad_rows.mean() < 0.7 and failure.ratio > 12 else rows
        self.rows = rows[:count] if self.deep else spread_out(rows, count)
        self.columns = column_limit(replay, name, failure.bad_channels)

    def is_worth_trying(self, allowance: Allowance, thorough: bool) -> bool:
        """Imitations are slow, those of partial sums most of all, so only errors of about their size get them."""
        looser, current = allowance.precision, self.replay.precision
        if looser.at("partial_sum") != current.at("partial_sum") or looser.tile != current.tile:
            affordable = len(self.region) < 4 or (thorough and (not self.deep or looser.tile >= 32))
            return affordable and self.failure.ratio < 12
        rows, observation = self.rows[:_GLANCED_ROWS], self.replay.observed[self.name]
        ((_, yardstick),) = replace(self.replay, precision=looser).yardsticks({self.name: rows}, 1, self.columns)
        glance = compare(tally(observation.select(rows)[:, : self.columns], yardstick, observation.judged(rows)))
        return bool(0.03 < np.median(glance.row_ratios) < 6)

    def shown(self, options: Sequence[Allowance]) -> tuple[float, Allowance] | None:
        """The one whose pattern the error holds most clearly, if it holds any, after its correlation."""
        # An imitation also holds the rounding that is allowed already, so what it explains must be more than that.
        size = np.median(self.failure.row_ratios[np.searchsorted(self._measured, self.rows)])
        found = [
            (each.correlation, allowance)
            for allowance in options
            for each in self._resemblances(allowance)
            if each.significance > _SIGNIFICANCE and each.correlation * size > 1
        ]
        return max(found, key=lambda each: each[0], default=None)

    def refutes(self, allowance: Allowance) -> bool:
        """Whether the error lacks a pattern that would have shown."""
        found = self._resemblances(allowance)
        return max(each.significance for each in found) + 2 < _LEAST_KEPT * max(each.power for each in found)

    def _resemblances(self, allowance: Allowance) -> list[Resemblance]:
        """Of the error to the effect of each imitation."""
        replay, rows, observation = self.replay, self.rows, self.replay.observed[self.name]
        variants = [
            {name: node for name in self.region if (node := within_scopes(each, replay.graph[name]))}
            for each in allowance.imitations
        ]
        ((_, imitated),) = replay.evaluator.variants({self.name: rows}, variants, self.columns)
        observed = observation.select(rows)[None, :, : self.columns]
        values = np.concatenate([observed, imitated[..., : observed.shape[-1]]])

        if self.deep and observation.node.width:  # earlier tokens are computed anyway, and spare many draws
            rows = np.union1d(rows, spread_out(np.arange(rows[-1] + 1), _DRAWN_ROWS // _FEWEST_DRAWS))
        samples = max(math.ceil(_DRAWN_ROWS / len(rows)), _FEWEST_DRAWS)
        draws, yardstick = replace(replay, precision=allowance.precision).draws(self.name, rows, samples, self.columns)
        counted = np.ones((len(rows), 1)) * (True if (judged := observation.judged(rows)) is None else judged)
        places = np.searchsorted(rows, self.rows)
        deviations = whitened(yardstick.expected[places], values, yardstick.spread[places]) * counted[places]
        draws = whitened(yardstick.expected, draws, yardstick.spread) * counted
        return resemblances(deviations[0], deviations[1:], draws, places)
