"""The faults of a capture that show with no model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from layerdiff.analysis.side_checks import aliasing
from layerdiff.analysis.side_checks.corruption import SAMPLE, find_corrupt, report_corruption
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.numerics.formats import Array
from layerdiff.trace.node_names import execution_key
from layerdiff.trace.trace import Named, Record


class LoneTrace:
    """A trace's tensors by name, with the first and the last values of those that are floats."""

    def __init__(self, named: Named) -> None:
        grouped = defaultdict(list)
        for name, record in named:
            grouped[f"{name} (statistics)" if "statistics" in record.attributes else name].append(record)
        self.records: Mapping[str, Sequence[Record]] = dict(grouped)
        self.heads: dict[str, Array] = {}
        self._tails: dict[str, Array] = {}
        for name, records in grouped.items():
            first, last = records[0], records[-1]
            if "float" in first.type and first.size and "statistics" not in first.attributes:
                read = first.ranges()
                self.heads[name] = read(0, SAMPLE).copy()
                self._tails[name] = (read if last is first else last.ranges())(
                    max(last.size - SAMPLE, 0), last.size
                ).copy()

    def flat(self, name: str) -> Array:
        return np.concatenate([record.load().reshape(-1) for record in self.records[name]])

    def identical(self) -> list[list[str]]:
        """Groups of equal tensors, each in order of execution."""
        known = all(map(execution_key, self._tails))
        order = sorted(self._tails, key=lambda name: execution_key(name) or (0, 0)) if known else self._tails
        # Caches are kept apart, since each equals what it stores.
        parts = ({name: self._tails[name] for name in order if name.endswith("_cache") == cache} for cache in (0, 1))
        return [group for tails in parts for group in aliasing.identical_groups(tails, self.flat)]

    def corruption(self) -> SideResult:
        """Values that no arithmetic gives. Whether the engine or only its logger read them takes more to tell."""
        names = [name for name in self.heads if not name.endswith(("scores", "probs"))]
        printed = {}
        for name in names:
            if self.records[name][0].step:
                columns = min(record.size for record in self.records[name])
                printed[name] = np.stack([record.ranges()(0, columns) for record in self.records[name]])
        heads = {name: self.heads[name] for name in names if name not in printed}
        result = SideResult()
        report_corruption(
            {name: kind for name, kind in find_corrupt(heads, printed, [*self.heads]).items() if kind.telling}, result
        )
        return result

    def returning(self, groups: Sequence[list[str]]) -> list[list[str]]:
        nodes = {name: key for name in self.heads if (key := execution_key(name))}
        return aliasing.returning_groups(groups, sorted(nodes, key=nodes.__getitem__))

    def report_aliases(self, groups: Sequence[list[str]], wrong: list[str], result: SideResult) -> None:
        aliasing.report_aliases([[self.records[name][0].name for name in group] for group in groups], wrong, result)
