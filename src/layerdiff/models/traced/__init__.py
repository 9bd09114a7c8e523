"""A graph for any causal language model that transformers can run, made by watching it run.

Its nodes lie at the boundaries of the model's modules. What behaves as one of our own operations becomes that
operation, and the rest is computed by the model's own code. PyTorch is imported only when a model is traced.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.errors import InputError
from layerdiff.graph.node import Graph
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Store
from layerdiff.weights.tensor import StoredTensor

Part = tuple[str, Array | None]
"""A node, and its columns in a module's fused value unless it is all of that."""


@dataclass(frozen=True)
class Layout:
    """How a module's tensor holds its tokens."""

    shape: tuple[int, ...]
    """For a single token."""
    axis: int

    def for_tokens(self, count: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], count, *self.shape[self.axis + 1 :])

    def as_rows(self, values: Array) -> Array:
        """`[tokens, width]`"""
        return np.moveaxis(values, self.axis, 0).reshape(values.shape[self.axis], -1)

    def from_rows(self, rows: Array) -> Array:
        return np.moveaxis(rows.reshape(len(rows), *np.delete(self.shape, self.axis)), 0, self.axis)


@dataclass(frozen=True)
class Place:
    """A module's input or output that holds nodes."""

    layout: Layout
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Checkpoint:
    """What transformers is asked to load."""

    name: str
    path: Path
    trust_remote_code: bool = False

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self.name} cannot be the reference: {reason}. Compare two traces with `layerdiff diff` instead."
        )


@dataclass(frozen=True)
class Feeding:
    """How forward calls can follow each other, so that transformers' own code gives what it gives in one call."""

    decodes: bool = True
    chunks: bool = True
    """Whether a later call can hold several tokens. Some recurrent layers then start again from an empty state."""
    explicit: bool = False
    """The model must be given its positions and its first cache."""


@dataclass(frozen=True)
class Traced:
    checkpoint: Checkpoint
    store: Store
    graph_for: Callable[[int], Graph]
    """The graph for inputs up to some length. With 0 it holds for any length, but does not look inside attention."""
    places: Mapping[str, list[Place | None]]
    """By a module's path, or by that and `.input`: what it holds each time that the module runs in a forward call."""
    longest_input: int | None
    feeding: Callable[[], Feeding]
    reason: str
    """Why there is no built-in graph, as the end of a sentence."""
    reference: str
    """Whose code runs."""
    settings: dict[str, Any]
    """The config as transformers reads it, with its defaults."""
    gaps: list[str]
    file_rows: Mapping[str, tuple[str, Array]]
    """For the nodes that one tensor of a GGUF file makes, its name and its row for each of the node's columns."""
    originals: Mapping[str, StoredTensor]
    """For each matrix that a GGUF file holds in the original's layout, the original."""
    unfound: list[str]
    """The original's matrices that are nowhere in that file."""

    @property
    def notes(self) -> list[str]:
        return [f"The reference is {self.reference}, because {self.reason}."]
