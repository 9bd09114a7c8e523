"""A rough measure, for telling which of some arrays is meant."""

import numpy as np

from layerdiff.numerics.formats import Array


def distance(values: Array, expected: Array) -> float:
    """Relative, over the leading columns that both `[rows, columns]` have."""
    columns = min(values.shape[-1], expected.shape[-1])
    values, expected = values[..., :columns], expected[..., :columns]
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(values - expected) / np.linalg.norm(expected), nan=np.inf))
