"""Says what was done to a weight that does not agree, by doing the same to the right one. Plain arrays in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerdiff.analysis.audit.tensors import Comparison, compare_tensor
from layerdiff.finding import Cause
from layerdiff.graph.rope import halves_to_adjacent
from layerdiff.numerics.formats import FLOAT16, Array

_MOST_ROWS_TO_MATCH = 16_384
_SKETCH = 512


@dataclass(frozen=True)
class _Guess:
    id: str
    does: str
    fix: str
    values: Array
    params: dict[str, Any] = field(default_factory=dict)


def explain_tensor(
    actual: Array,
    expected: Array,
    types: Sequence[str] = (),
    step: float = 0.0,
    *,
    is_bias: bool = False,
    rotary_head_size: int = 0,
    others: Callable[[], Iterable[tuple[str, Array]]] = tuple,
) -> Cause | None:
    """The first edit of `expected` that gives `actual`, which may be only the first values. None if none does.

    `rotary_head_size` is for a weight whose rows RoPE turns. `others` gives the tensors that it could have been
    mixed up with, by name. The rest is as for `compare_tensor`.
    """
    with np.errstate(all="ignore"):
        comparison = compare_tensor(actual, expected, types, step)
        if comparison.agrees:
            return None
        finite = np.nan_to_num(actual, nan=np.nan, posinf=1, neginf=-1)  # as the guess of an overflow writes it
        for guess in _guesses(actual, expected, comparison, is_bias, rotary_head_size, others):
            if guess.values.size < actual.size:
                continue
            left = compare_tensor(finite, guess.values, types, step)
            if left.agrees:
                kind = guess.id.partition(".")[0]
                needs = "the original's values"
                return Cause(kind, guess.id, "reproduced", guess.params, guess.does, needs, guess.fix, error=left.error)
    return None


def describe_damage(actual: Array, comparison: Comparison) -> str:
    """The shape of an error that nothing explains, in words."""
    rows = np.atleast_2d(actual)
    bad = comparison.bad_rows
    if not np.isfinite(actual).all():
        return f"{np.count_nonzero(~np.isfinite(actual)):,} values are NaN or infinite"
    if not 0 < len(bad) < len(rows):
        return "the error is spread over the whole tensor"
    state = "differ" if rows[bad].any() else "are zero"
    return f"{len(bad):,} of {len(rows):,} rows {state}, the first {bad[0]} and the last {bad[-1]}"


def _guesses(
    actual: Array,
    expected: Array,
    comparison: Comparison,
    is_bias: bool,
    head_size: int,
    others: Callable[[], Iterable[tuple[str, Array]]],
) -> Iterator[_Guess]:
    """The most specific first."""
    if not actual.any():
        identifier = "bias.missing" if is_bias else "weight_source.zeros"
        yield _Guess(identifier, "holds only zeros", "write the tensor's values", np.zeros_like(expected))
        return
    if np.isinf(actual).any():
        clipped = np.where(np.isinf(FLOAT16.round(expected)), np.sign(expected), expected)
        yield _Guess("precision.overflow", "overflowed float16", "store it as bfloat16 or float32", clipped)
        return
    if head_size and len(expected) % head_size == 0:
        order = halves_to_adjacent(len(expected), head_size)
        fix = "reorder each head's rows once for an engine that pairs neighbours, and never for one that pairs halves"
        # Each id says what RoPE then does to these rows.
        does = "was not reordered for RoPE that pairs neighbours"
        yield _Guess("rope_pairing.adjacent", does, fix, expected[np.argsort(order)])
        does = "was reordered once too often for RoPE that pairs neighbours"
        yield _Guess("rope_pairing.halves", does, fix, expected[order])
    if expected.ndim == 2:
        fix = "write it with the other axis first"
        yield _Guess("weight_layout.transposed", "is transposed", fix, expected.T)
        if expected.shape[0] != expected.shape[1]:
            turned = expected.reshape(expected.shape[::-1]).T
            yield _Guess("weight_layout.transposed", "was read with its two sizes swapped", fix, turned)
    elif not is_bias:
        for offset in (1, -1):
            fix = "add 1 once to the norms of a Gemma on their way into GGUF, and to no others"
            yield _Guess("norm.weight_offset", f"is off by {offset:+}", fix, expected + offset, {"offset": offset})
    scale, resembles = comparison.scale, _resembles(actual, expected)
    if abs(scale) > 1e-6 and resembles:
        identifier = "bias.multiple" if is_bias else "scale.constant"
        does, factor = f"is multiplied by {scale:.4g}", float(f"{scale:.6g}")
        yield _Guess(identifier, does, "remove the factor", expected * np.float32(scale), {"factor": factor})
    for name, values in others():
        identifier = "bias.source" if is_bias else "weight_source.other_tensor"
        yield _Guess(identifier, f"holds the values of {name}", "correct the map of names", values, {"source": name})
    # Where every row is a little off, as in another fine-tune, matching them all would take long and find nothing.
    if (
        actual.shape == expected.shape
        and actual.ndim == 2
        and not (resembles and len(comparison.bad_rows) == len(actual))
    ):
        for axis, word in enumerate(("rows", "columns")):
            order = matched_order(actual.swapaxes(0, axis), expected.swapaxes(0, axis))
            if len(order):
                does = f"has its {word} in another order, which starts {', '.join(map(str, order[:6]))}"
                values, params = expected.take(order, axis), {"order_starts": order[:16].tolist()}
                yield _Guess(
                    "weight_layout.rows" if axis == 0 else "weight_layout.columns",
                    does,
                    f"keep the order of the {word}",
                    values,
                    params,
                )


def _resembles(actual: Array, expected: Array) -> bool:
    """Whether they point the same way. With 2-bit noise, a scale could otherwise be fitted to almost anything."""
    first, second = actual.reshape(-1), expected.reshape(-1)[: actual.size]
    return bool(abs(first @ second) > 0.8 * np.linalg.norm(first) * np.linalg.norm(second))


def matched_order(actual: Array, expected: Array) -> Array:
    """For each row of `actual`, the nearest of `expected`. Empty unless that is a permutation."""
    if len(actual) > _MOST_ROWS_TO_MATCH:
        return np.empty(0, int)
    actual, expected = actual[:, :_SKETCH], expected[:, :_SKETCH]
    half_squares = np.vecdot(expected, expected) / 2
    parts = np.array_split(actual, len(actual) // 1024 + 1)
    order = np.concatenate([(part @ expected.T - half_squares).argmax(axis=1) for part in parts])
    return order if len(np.unique(order)) == len(order) else np.empty(0, int)
