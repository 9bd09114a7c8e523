"""Gives the tensors that were held their nodes' names, and a row for each token."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from layerdiff.capturing.transformers.holding import Held


@dataclass(frozen=True)
class Arrangement:
    """How an architecture lays out the tensors that are not `[batch, tokens, width]`."""

    heads_first: frozenset[str] = frozenset()
    """The roles that come as `[batch, heads, tokens, size]`."""
    group: int = 1
    """Queries get this many times the columns of keys in a fused projection."""

    def as_rows(self, held: Held, batch: int, count: int) -> Iterator[tuple[str, Tensor]]:
        """Each node's name and its `[batch * count, width]` values. Scores and probabilities keep their shape."""
        for (layer, roles), values in held.items():
            prefix = "" if layer is None else f"layers.{layer}."
            if roles in ("scores", "probs"):
                yield prefix + roles, values
                continue
            # A patched model may have the other order, so the shape decides where it can.
            if (
                values.ndim == 4
                and values.shape[2] == count
                and (values.shape[1] != count or roles in self.heads_first)
            ):
                values = values.transpose(1, 2)
            rows = values.reshape(batch * count, -1)
            if " " not in roles:
                yield prefix + roles, rows
                continue
            shares = {prefix + role: self.group if role == "q" else 1 for role in roles.split()}
            widths = [rows.shape[1] * share // sum(shares.values()) for share in shares.values()]
            yield from zip(shares, torch.split(rows, widths, -1), strict=True)
