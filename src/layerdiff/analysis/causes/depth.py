"""Guesses which layer of a deep region holds a fault, so that the search can try that one first.

A fault in a branch mostly takes away some of what the branch should add. So its error leans towards the effect of
weakening that branch, in a way that weakening the others cannot imitate.
"""

import numpy as np

from layerdiff.analysis.causes.suspect import State
from layerdiff.analysis.causes.trial import Trial
from layerdiff.faults.edits import before, within_scopes
from layerdiff.graph.attention import Softmax
from layerdiff.graph.node import Node
from layerdiff.graph.operations import Add
from layerdiff.numerics.formats import Array

_WEAKENED = np.float32(0.7)
_RIDGE = 1e-3


def layer_shares(trial: Trial, state: State, layers: list[int]) -> dict[int, float]:
    """Each layer's share of the evidence in the error that `state` leaves, the greatest first."""
    given = trial.changes(state)
    probes: list[Node] = []
    for node in trial.replay.graph.edited(given):
        if node.name in trial.focus and isinstance(node.operation.core, Add | Softmax):
            edit = before(int(isinstance(node.operation.core, Add)), lambda values: values * _WEAKENED)
            probes += filter(None, [within_scopes(edit, node)])
    # Without evidence: engines treat the first and the last layer specially, and late layers cost least to try.
    shares = dict.fromkeys([*layers[:1], *layers[::-1]], 0.0)
    if probes:
        error = trial.errors([state])[0]
        effects = np.stack(list(trial.errors_of([{**given, probe.name: probe} for probe in probes]))) - error
        for probe, share in zip(probes, _own_shares(effects, error), strict=True):
            if probe.layer in shares:
                shares[probe.layer] += float(share)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _own_shares(effects: Array, error: Array) -> Array:
    """How much of `error` `[rows, columns]` each of `effects` `[probes, rows, columns]` alone can fit.

    Each row is fitted by itself, since a fault takes more from some tokens than from others.
    """
    directions = effects.swapaxes(0, 1).astype(np.float64)
    directions /= np.linalg.norm(directions, axis=2, keepdims=True) + 1e-30
    inverse = np.linalg.inv(directions @ directions.swapaxes(1, 2) + _RIDGE * np.eye(len(effects)))
    weights = (inverse @ (directions @ error[..., None]))[..., 0]
    own = np.square(weights) / inverse.diagonal(axis1=1, axis2=2)
    shares: Array = (own / (own.sum(axis=1, keepdims=True) + 1e-30)).mean(axis=0)
    return shares
