"""Draws rounding errors on the card: the same ones as on the host, with one kernel for all of a value."""

from typing import Any

import numpy as np
import torch

from layerdiff.card.arrays import CardArray, place
from layerdiff.card.functions import UFUNCS
from layerdiff.numerics.formats import Array, Format
from layerdiff.numerics.rounding import Noise

_RUNS: dict[tuple[bytes, torch.device], torch.Tensor] = {}
"""Every run of draws in each pool. All pools have the same signs, so their first values tell them apart."""


class CardNoise(Noise):
    def __init__(self, noise: Noise, device: torch.device) -> None:
        vars(self).update(vars(noise))  # the draws go on from where its own are
        self._device = device

    def stored(self, values: Array, number_format: Format, step: float = 0.0) -> Array:
        return super().stored(place(values, self._device), number_format, step)

    def _combine(self, function: np.ufunc, values: Any, pool: Array) -> Any:
        if not isinstance(values, CardArray):
            return super()._combine(function, values, pool)
        run, size = len(pool) // 2, values.size // len(values)
        key = pool[:64].tobytes(), self._device
        if key not in _RUNS:
            _RUNS[key] = place(pool, self._device).tensor.unfold(0, run, 1)
        offsets = place(self._random.integers(run, size=(-(-size // run), self.samples)).T, self._device).tensor
        draws = _RUNS[key][:, :size][offsets].flatten(1)[:, :size].unflatten(1, values.shape[1:])
        source = values.tensor
        if len(source) not in (1, self.samples + 1):
            source = source[torch.arange(self.samples + 1, device=self._device) % len(source)]
        return CardArray(torch.cat([source[:1], UFUNCS[function](source[-self.samples :], draws)]))
