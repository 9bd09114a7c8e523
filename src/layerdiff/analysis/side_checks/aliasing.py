"""Finds tensors that hold a later tensor's values, because the logger kept a pointer to a buffer that was reused.

Equal tensors prove nothing: a skipped operation or an output left unwritten copies an earlier value forward. Only a
logger can copy a later value back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.numerics.formats import Array
from layerdiff.report.text import shortened
from layerdiff.trace.node_names import node_role

_FEWEST_DISTINCT = 6


def identical_groups(samples: Mapping[str, Array], load: Callable[[str], Array]) -> list[list[str]]:
    """Names with the same varied values, in the order of `samples`. Only those with equal samples are loaded."""
    groups = []
    for names in alike_samples(samples):
        by_values = defaultdict(list)
        for name in names:
            by_values[hash(load(name).tobytes())].append(name)
        groups += [group for group in by_values.values() if len(group) > 1]
    return groups


def alike_samples(samples: Mapping[str, Array]) -> list[list[str]]:
    by_sample = defaultdict(list)
    for name, sample in samples.items():
        by_sample[sample.tobytes()].append(name)
    return [names for names in by_sample.values() if len(names) > 1 and _varied(samples[names[0]])]


def returning_groups(groups: Sequence[list[str]], names: Iterable[str]) -> list[list[str]]:
    """Groups in which the residual stream changes and then comes back, digit for digit. `names` are in order."""
    stream = [name for name in names if node_role(name) in ("embed", "out")]
    places = ([stream.index(name) for name in group if name in stream] for group in groups)
    return [group for group, at in zip(groups, places, strict=True) if at and at[-1] - at[0] >= len(at)]


def report_aliases(groups: Sequence[list[str]], wrong: list[str], result: SideResult) -> None:
    if wrong:
        examples = "; ".join(shortened(group, 4).replace(", ", " = ") for group in groups[:2])
        result.add_capture_fault(
            "aliased",
            f"The dump holds identical values under different names: {examples}",
            "The logger kept a pointer to a buffer that the engine reuses. Copy each tensor when it is computed.",
            wrong,
            "an earlier tensor holds the values of a later one",
        )


def _varied(sample: Array) -> bool:
    """Zeros, constants and overflow are equal without sharing anything."""
    return len(np.unique(sample[np.isfinite(sample)])) >= _FEWEST_DISTINCT
