"""Tells padding and the ends of sequences where a trace has no mask: from its positions, or else from its tokens."""

from dataclasses import replace
from itertools import count

import numpy as np

from layerdiff.analysis.batches.layout import Layout
from layerdiff.graph.batch import PADDING
from layerdiff.models.config import Config
from layerdiff.numerics.formats import Array


def readings(layout: Layout, config: Config) -> list[Layout]:
    """The layout with all that may be padding as such and then, if some of that may be tokens, with those as tokens."""
    rows = [row for call in np.unique(layout.calls).tolist() for row in layout.grid(call) if len(row) > 1]
    positions, owners = layout.positions, layout.owners.copy()
    if positions is not None and any(_restarts(positions[row[owners[row] != PADDING]]) for row in rows):
        return [layout if len(layout.sequences) > len(set(layout.lanes.tolist())) else _packed(layout, positions)]
    if layout.stated or PADDING in owners or not layout.lanes.any():
        return [layout]
    if positions is not None:
        for row in rows:
            owners[row[~_rising(positions[row])]] = PADDING
        if PADDING in owners:
            return [replace(layout, owners=owners)]
    sure, possible = _padding_by_tokens(layout, config)
    masks = [possible, sure] if (possible != sure).any() else [sure]
    return [replace(layout, owners=np.where(mask, PADDING, owners)) for mask in masks]


def _rising(positions: Array) -> Array:
    """Which positions are part of a count. Padding has one constant, such as 0, 1 or -1."""
    steps = (np.diff(positions) == 1) & (positions[:-1] >= 0)
    rising: Array = np.append(steps, positions[-1] == 0 and not steps.any()) | np.insert(steps, 0, False)
    return rising


def _restarts(positions: Array) -> bool:
    """Whether a second count begins after a first."""
    counting = positions[_rising(positions)] if len(positions) > 1 else positions
    return bool((np.diff(counting) < 0).any())


def _packed(layout: Layout, positions: Array) -> Layout:
    """Position 0 starts a sequence, and any other continues the first one of its lane that has come so far."""
    owners, numbers = np.full(len(positions), PADDING), count()
    awaited: dict[tuple[int, int], list[int]] = {}
    for slot in layout.in_order((layout.owners != PADDING) & (positions >= 0)).tolist():
        lane, position = int(layout.lanes[slot]), int(positions[slot])
        if position == 0 or awaited.get((lane, position)):
            owners[slot] = awaited[lane, position].pop(0) if position else next(numbers)
            awaited.setdefault((lane, position + 1), []).append(int(owners[slot]))
    return replace(layout, owners=owners, stated=False)


def _padding_by_tokens(layout: Layout, config: Config) -> tuple[Array, Array]:
    """Masks of the slots that are padding, and that may be: runs of one id at an end of a call's row."""
    beginnings, fillers = (
        {each for name in names for each in np.ravel(config.values.get(f"{name}_token_id", -1)).tolist()}
        for names in (("bos",), ("pad", "eos"))
    )
    fillers.add(0)
    sure, possible = np.zeros((2, len(layout.tokens)), bool)
    for call in np.unique(layout.calls).tolist():
        grid = layout.grid(call)
        for edge in (*grid[layout.columns[grid[:, 0]] == 0], *grid[:, ::-1]):
            ids, leading = layout.tokens[edge], layout.columns[edge[0]] == 0
            length = int((ids != ids[0]).argmax())
            if length > 1 or (length and ids[0] in fillers):
                possible[edge[:length]] = True
            # One such token could be text, and so could the last of a run of the token that begins a text.
            if length > 1 and ids[0] in fillers:
                sure[edge[: length - (leading and ids[0] in beginnings)]] = True
    return sure, possible
