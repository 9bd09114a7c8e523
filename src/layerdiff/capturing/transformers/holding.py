"""Keeps a forward call's tensors until they are written. On a GPU the model waits for each line of Python here, so
naming and reshaping them is left until then."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# The caller may get these, and a cache is written to again.
_ALWAYS_COPIED = {"k_cache", "v_cache", "probs", "out"}

Held = dict[tuple[int | None, str], Tensor]
"""By layer and role. Roles that share the columns of a tensor are joined by spaces."""


class Holding:
    """Copies each tensor, unless the layer's code was seen to overwrite none of them earlier in the same call."""

    def __init__(self) -> None:
        self.layer: int | None = None
        self.size = 0
        """In bytes."""
        self._held: Held = {}
        self._borrowing = False
        self._harmless: dict[Hashable, bool] = {}
        self._on_trial: Hashable = None
        self._originals: list[tuple[Tensor, Tensor]] = []

    def begin_call(self) -> None:
        self.begin_layer(None, None)
        self._harmless.clear()

    def begin_layer(self, index: int | None, code: Hashable) -> None:
        """Layers with equal `code` run the same operations. None says nothing of that."""
        self.layer, self._borrowing = index, self._harmless.get(code, False)
        self._on_trial, self._originals = None if code in self._harmless else code, []

    def end_layer(self) -> None:
        if self._on_trial is not None:
            self._harmless[self._on_trial] = all(torch.equal(*pair) for pair in self._originals)
        self.begin_layer(None, None)

    def hold(self, role: str, values: Tensor, replace: bool = True) -> None:
        """Of a module that runs twice, the last result is the one that counts."""
        key = self.layer, role
        if not replace and key in self._held:
            return
        self.size += values.nbytes
        if self._borrowing and role not in _ALWAYS_COPIED:
            self._held[key] = values
            return
        copy = self._held[key] = (values.detach() if values.requires_grad else values).clone()
        if self._on_trial is not None and role not in _ALWAYS_COPIED:
            self._originals.append((values, copy))

    def release(self) -> Held:
        held, self._held, self.size = self._held, {}, 0
        return held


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
