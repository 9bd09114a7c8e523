"""Keeps a forward call's tensors until they are written.

On a GPU the model waits for each line of Python here, so naming and reshaping them is left until then.
"""

from collections.abc import Hashable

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
