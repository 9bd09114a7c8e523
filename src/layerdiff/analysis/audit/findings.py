"""Words the findings about a file."""

from collections.abc import Sequence
from itertools import zip_longest

from layerdiff.finding import Cause, Extent, Finding
from layerdiff.graph.names import layer_of
from layerdiff.report.text import shortened


def file_finding(title: str, cause: Cause | None, nodes: Sequence[str] = (), layer_count: int = 0) -> Finding:
    layers = sorted({layer for layer in map(layer_of, nodes) if layer is not None})
    scope = Extent()
    if len(layers) == layer_count > 1:
        scope = Extent(f"in all {layer_count} layers")
    elif len(layers) > 1:
        scope = Extent(f"in layers {shortened(map(str, layers), 8)}", layers)
    elif layers:
        scope = Extent(layers=layers)
    return Finding(title, "file", list(dict.fromkeys(nodes)), [cause] if cause else [], scope)


def read_off(identifier: str, does: str, needs: str, fix: str, **params: object) -> Cause:
    """A cause that needs no search, because the two files state it."""
    return Cause(identifier.partition(".")[0], identifier, "reproduced", params, does, needs, fix)


def first_difference(found: Sequence[object], needed: Sequence[object]) -> int:
    """Where a quotation of two unequal sequences should start."""
    return next(index for index, (theirs, ours) in enumerate(zip_longest(found, needed)) if theirs != ours)
