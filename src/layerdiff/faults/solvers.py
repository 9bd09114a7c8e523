"""Reads the structure of a fault off an operation's inputs and its wrong output."""

import numpy as np

from layerdiff.faults.definition import Evidence
from layerdiff.graph.experts import Experts
from layerdiff.graph.node import Context
from layerdiff.graph.rope import Rope
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import EXACT
from layerdiff.weights.store import Store

_MOST_ROWS = 48


def match_columns(evidence: Evidence, pool: Array) -> Array | None:
    """For each observed column, the column of `pool` `[rows, columns]` that it equals, if nearly all have one."""
    rows = evidence.fitting[:_MOST_ROWS]
    if len(rows) < 3 or evidence.observed.shape[1] * pool.shape[1] > 1 << 27:
        return None
    size = np.median(np.abs(pool[rows]), axis=1, keepdims=True) + 1e-30
    observed, candidates = (evidence.observed[rows] / size).astype(np.float64), (pool[rows] / size).astype(np.float64)
    distances = np.square(candidates).sum(axis=0) - 2 * observed.T @ candidates
    order: Array = distances.argmin(axis=1)
    misses = np.square(observed - candidates[:, order]).sum(axis=0) > 0.01 * np.square(observed).sum(axis=0)
    return None if misses.mean() > 0.05 or len(np.unique(order)) < 2 else order


def term_factors(evidence: Evidence, inputs: Array, weight: Array) -> Array:
    """The whole number `[terms]` by which each term of a product was multiplied: 0 if it is missing."""
    rows = evidence.fitting[:_MOST_ROWS]
    size = np.linalg.norm(inputs[rows], axis=1, keepdims=True) + 1e-30
    values, error = inputs[rows] / size, (evidence.observed - evidence.expected)[rows] / size
    diagonal = np.square(values).sum(axis=0) * np.einsum("ij,ij->j", weight, weight)
    diagonal += 1e-6 * np.median(diagonal) + 1e-30
    # Conjugate gradients on the normal equations, which are never formed.
    solution = np.zeros(len(diagonal), np.float32)
    residual = (values * (error @ weight)).sum(axis=0)
    direction = residual / diagonal
    energy = start = residual @ direction
    for _ in range(40):
        if not energy > 1e-9 * start:
            break
        product = (values * ((values * direction) @ weight.T @ weight)).sum(axis=0)
        step = energy / (direction @ product)
        solution += step * direction
        residual -= step * product
        previous, energy = energy, residual @ (residual / diagonal)
        direction = residual / diagonal + energy / previous * direction
    factors: Array = np.rint(1 + solution)
    return factors


def pair_turns(evidence: Evidence, rope: Rope) -> Array:
    """Complex numbers `[rows, pairs]` whose argument is the angle by which each pair was turned."""

    def as_complex(values: Array) -> Array:
        heads = values.reshape(len(values), -1, rope.head_size).astype(np.float64)
        pairs: Array = heads[..., rope.pairs[0]] + 1j * heads[..., rope.pairs[1]]
        return pairs

    source = evidence.value(evidence.node.inputs[0])[evidence.rows]
    turns: Array = (as_complex(evidence.observed) * as_complex(source).conj()).sum(axis=1)
    return turns


def fit_frequencies(turns: Array, positions: Array) -> Array:
    """The frequency `[pairs]` of each pair. Early positions fix the whole turns of later ones."""
    frequencies = np.zeros(turns.shape[1])
    reach = 1
    while True:
        near = positions <= reach
        at, weights = positions[near, None], np.abs(turns[near])
        missing = np.angle(turns[near] * np.exp(-1j * at * frequencies))
        frequencies += (weights * at * missing).sum(axis=0) / ((weights * at * at).sum(axis=0) + 1e-300)
        if near.all():
            return frequencies
        reach *= 2


def fit_positions(turns: Array, frequencies: Array, limit: int) -> Array:
    """The whole position `[rows]`, within ±`limit`, that best explains each row's angles."""
    choices = np.arange(-limit, limit + 1)
    agreement = (turns @ np.exp(-1j * frequencies[:, None] * choices)).real
    best: Array = choices[agreement.argmax(axis=1)]
    return best


def seen_keys(scores: Array, values: Array, mixed: Array, default: Array) -> Array:
    """The keys `[keys]` that a query saw, given its scores `[heads, keys]`, values `[heads, keys, size]` and output.

    The output is the weighted mean of the seen values, so their weighted distances from it sum to zero.
    """
    from scipy.optimize import nnls

    weights = np.exp((scores - scores.max(axis=1, keepdims=True)).astype(np.float64))
    terms = (weights[..., None] * (values - mixed[:, None])).swapaxes(1, 2).reshape(-1, scores.shape[1])
    sizes = np.linalg.norm(terms, axis=0) + 1e-12 * np.abs(values).max() + 1e-300
    share = weights.sum(axis=0) / sizes
    system = np.vstack([terms / sizes, share / share.max()])
    counts = nnls(system, np.eye(len(system))[-1], maxiter=50 * len(sizes))[0] / sizes
    influence = counts * weights.sum(axis=0)
    seen: Array = counts > counts[influence.argmax()] / 2
    return np.where(
        weights.max(axis=0) > 1e-3 * influence.sum() / counts[influence.argmax()] / len(scores), seen, default
    )


def match_rows(evidence: Evidence) -> Array | None:
    """For each token `[tokens]`, the token whose right row it holds, or -1 for zeros; if every row is one of those."""
    tokens = int(evidence.rows[-1]) + 1
    pool = np.vstack([evidence.expected, np.zeros(evidence.expected.shape[1])]).astype(np.float64)
    observed = evidence.observed[evidence.wrong].astype(np.float64)
    nearest = (np.square(pool).sum(axis=1) - 2 * observed @ pool.T).argmin(axis=1)
    if (np.square(observed - pool[nearest]).sum(axis=1) > 0.01 * np.square(observed).sum(axis=1)).any():
        return None
    sources = np.arange(tokens)
    sources[evidence.rows[evidence.wrong]] = np.append(evidence.rows, -1)[nearest]
    return sources if (sources[evidence.rows[evidence.wrong]] >= 0).any() else None


def match_experts(evidence: Evidence, mixture: Experts, store: Store, run: Run) -> list[int] | None:
    """For each expert, the one that did its work, or -1 for none; unless each did its own."""
    wrong = np.flatnonzero(evidence.wrong)[:_MOST_ROWS]
    rows, count = evidence.rows[wrong], len(mixture.experts)
    values, weights = (evidence.value(name)[rows] for name in evidence.node.inputs[:2])
    if 2 * count > values.shape[1]:
        return None
    context = Context(store, run, EXACT, rows, len(run))
    results = np.stack([expert.apply(context, values[None])[0] for expert in mixture.experts], axis=2)
    if not np.isfinite(results).all():
        return None
    # The weight [rows, experts] that each expert's result really got.
    found = (np.linalg.pinv(results) @ evidence.observed[wrong, :, None])[..., 0]
    targets = list(range(count))
    for index in np.flatnonzero(weights.any(axis=0)):
        used = weights[:, index] != 0
        own = weights[used, index, None]
        shares = found[used] / own
        # The stand-in may have been chosen too, and then it holds both weights.
        misses = np.median(np.minimum(np.abs(shares - 1), np.abs(shares - weights[used] / own - 1)), axis=0)
        if np.median(shares[:, index]) < 0.5 or misses[index] > 0.1 > misses.min():
            targets[index] = int(misses.argmin()) if misses.min() < 0.1 else -1
    return targets if targets != list(range(count)) else None
