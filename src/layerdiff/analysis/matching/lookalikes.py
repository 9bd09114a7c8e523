"""Recognises, with no replay, tensors that are no node's: weights, masks, tables, distributions and copies."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from layerdiff.analysis.matching.views import View
from layerdiff.trace.trace import Record
from layerdiff.weights.store import Store

_SAMPLE = 32
_LAST_ROWS = 4


class Lookalikes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._weights = defaultdict(list)
        for name, tensor in store.tensors.items():
            self._weights[tuple(sorted(tensor.shape))].append(name)
        self._starts: dict[str, np.ndarray] = {}

    def is_weight(self, record: Record) -> bool:
        """Whether it starts as a tensor of the model file does, transposed or not."""
        names = self._weights.get(tuple(sorted(record.shape)), ())
        values = record.load() if names else np.zeros(0)
        starts = [each.reshape(-1, each.shape[-1])[0, :_SAMPLE] for each in (values, values.T) if names]
        for name in names:
            if name not in self._starts:
                self._starts[name] = self._store.read(name, 0, 1).reshape(-1)[:_SAMPLE]
            start = self._starts[name]
            if any(each.shape == start.shape and np.allclose(each, start, rtol=0.01, atol=1e-7) for each in starts):
                return True
        return False

    def describe(self, record: Record) -> str | None:
        if "float" not in record.type:
            return "it holds no floats"
        if record.size < 2:
            return "it holds no more than one value"
        if self.is_weight(record):
            return "it is a weight"
        values = record.load()
        if len(np.unique(values.reshape(-1)[:: record.size // 1000 + 1 | 1])) == 2 and not np.isnan(values).any():
            return "it is a mask"
        # At position 0 all angles are 0, and the last one hardly moves after it.
        rows = values.reshape(-1, values.shape[-1])[:_SAMPLE]
        if 0.5 < np.abs(rows).max() <= 2 and np.ptp(rows[0]) == 0 < np.ptp(rows[:, 0]) and np.ptp(rows[:, -1]) < 0.05:
            return "it is a table of cosines or sines"
        return None


def is_distribution(view: View) -> bool:
    """Whether its rows are probabilities, or their logarithms."""
    rows = view.read(view.rows[-_LAST_ROWS:], 0)
    sums = np.exp(rows).sum(axis=1) if rows.min() < 0 else rows.sum(axis=1)
    return bool((np.abs(sums - 1) < 0.02).all())


def copies(records: Iterable[Record], originals: Iterable[Record]) -> dict[int, str]:
    """By id, those `records` that hold the values of another in any order, with that one's name."""
    wanted = list(records)
    sizes = {record.size for record in wanted}
    seen: dict[tuple[int, int], str] = {}
    found = {}
    for record in (*(each for each in originals if each.size in sizes), *wanted):
        values = record.load().astype(np.float32, copy=False)
        if values.size and np.ptp(values) > 0:
            key = record.size, int(values.view(np.uint32).sum(dtype=np.uint64))
            if key in seen:
                found[id(record)] = seen[key]
            seen.setdefault(key, record.name)
    return found
