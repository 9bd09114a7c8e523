"""How the records that several ranks made of one node fit together, as far as their shapes tell."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerdiff.dialects.translation import split_columns
from layerdiff.graph.node import Node
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Record

_VOCABULARY_PADDING = 1024

Key = tuple[str, int | None, int]
"""What the ranks' records of one tensor share: a name, a call, and which of those with both it is."""


@dataclass(frozen=True)
class Shards:
    records: Sequence[Record]
    """In order of rank."""
    axis: int
    copies: int
    """The number of neighbouring ranks that hold the same part: all of them, if the node is not divided."""

    @property
    def divided(self) -> bool:
        return self.copies < len(self.records)

    @cached_property
    def identical(self) -> bool:
        """Whether the copies of each part are."""
        return all(
            same_values(record, self.records[index - 1])
            for index, record in enumerate(self.records)
            if index % self.copies
        )

    def joined(self, index: int) -> Record:
        """The whole node, with the copy of the rank at `index` where there are several."""
        parts = self.records[index % self.copies :: self.copies]
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in parts)

        def load() -> Array:
            return np.concatenate([part.load() for part in parts], self.axis)

        return replace(parts[0], shape=tuple(shape), load=load)


def same_values(first: Record, second: Record) -> bool:
    return np.array_equal(first.load(), second.load(), equal_nan=True)


def summed(records: Sequence[Record]) -> Record:
    return replace(records[0], load=lambda: sum((record.load() for record in records[1:]), records[0].load()))


def split_fused(record: Record, nodes: Sequence[Node], ranks: int) -> list[Record]:
    """A rank's share of a fused projection holds its share of each part, and at least a head of it."""
    return split_columns(record, [node.width // min(node.heads or ranks, ranks) for node in nodes])


def fit_shards(node: Node, records: Sequence[Record], tokens: int) -> Shards | None:
    """`tokens` is the number of rows that a whole record would have."""
    ranks, shape = len(records), records[0].shape
    if not all(record.size and len(record.shape) == len(shape) for record in records) or not shape:
        return None
    head_size = node.width // node.heads if node.heads else 0
    for axis in _axes(node, shape, tokens, head_size):
        if not _alike_but_for(axis, records):
            continue
        whole, one_head = (node.width, head_size) if axis == -1 else (node.heads, 1)
        sizes = [record.shape[axis] for record in records]
        spare = _VOCABULARY_PADDING * (node.role == "logits")
        if all(whole <= size <= whole + spare for size in sizes) and len(set(sizes)) == 1:
            return Shards(records, axis, ranks)
        if whole <= sum(sizes) <= whole + spare:
            return Shards(records, axis, 1)
        if set(sizes) == {one_head} and ranks % node.heads == 0:  # more ranks than KV heads
            return Shards(records, axis, ranks // node.heads)
    return None


def by_tokens(node: Node, records: Sequence[Record], tokens: int) -> Shards | None:
    """Sequence parallelism: each rank holds whole rows, for a run of the tokens."""
    if any(record.shape[-1:] != (node.width,) or record.size == 0 or len(record.shape) < 2 for record in records):
        return None
    axis = int(np.argmax(records[0].shape[:-1])) - len(records[0].shape)
    fits = sum(record.size for record in records) == tokens * node.width and _alike_but_for(axis, records)
    return Shards(records, axis, 1) if fits and not same_values(*records[:2]) else None


def _alike_but_for(axis: int, records: Sequence[Record]) -> bool:
    return len({(record.shape[:axis], record.shape[axis:][1:]) for record in records}) == 1


def _axes(node: Node, shape: tuple[int, ...], tokens: int, head_size: int) -> list[int]:
    """Those along which the node may be divided, the most likely first."""
    if not node.width:
        return [-3] if len(shape) > 2 else [-2] * (len(shape) == 2)
    if shape[-1] != head_size:
        return [-1]
    whole_cache = node.role.endswith("_cache") and len(shape) == 4 and shape[-3] != tokens
    heads = [axis for axis in ((-3, -2) if whole_cache else (-2, -3)) if len(shape) >= -axis]
    heads.sort(key=lambda axis: shape[axis] == tokens)
    return [*heads, -1] if np.prod(shape[:-1]) > tokens else [-1, *heads]
