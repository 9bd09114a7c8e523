"""A sequence that an engine ran beside others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array

PADDING = -1
"""The owner of a slot that holds no token."""


@dataclass(frozen=True, eq=False)
class Lane:
    """The slots that share a row of the batch, and so of the KV cache: a padded sequence, or several packed ones."""

    owners: Array
    """For each slot, its sequence."""
    positions: Array | None
    """Those that the engine says it used."""
    caches: Callable[[tuple[int, ...], bool], Mapping[str, Array]]
    """`[slots, width]` of each cache node. What was not captured is computed with the slots at these positions and,
    if the flag is set, with each sequence seeing only itself."""

    def counted(self, padding: int) -> Array:
        """Each token's position in its own sequence, and `padding` in the other slots."""
        positions = np.full(len(self.owners), padding)
        for owner in set(self.owners.tolist()) - {PADDING}:
            positions[self.owners == owner] = np.arange((self.owners == owner).sum())
        return positions


@dataclass(frozen=True, eq=False)
class BatchedRun(Run):
    """It holds only the sequence's own tokens. Faults of batching may look at the rest."""

    sequence: int
    lanes: Mapping[int, Lane]
    """The lane of each sequence of the batch."""

    @property
    def lane(self) -> Lane:
        return self.lanes[self.sequence]

    @cached_property
    def slots(self) -> Array:
        """Where each token lies in its lane."""
        return np.flatnonzero(self.lane.owners == self.sequence)
