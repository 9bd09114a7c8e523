"""Makes the model's own code faulty, in the ways that a `BlackBox` can be."""

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layerdiff.graph.black_box import BlackBox
from layerdiff.graph.operations import ACTIVATIONS
from layerdiff.models.traced.network import name_of
from layerdiff.models.traced.parameters import LazyParameter


class Altering(TorchDispatchMode):
    """For one run."""

    def __init__(self, operation: BlackBox) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._swap, self._score_factor = operation.swap, operation.score_factor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if self._swap and name == self._swap[0] and not isinstance(args[0], LazyParameter):
            swapped = torch.tensor(ACTIVATIONS[self._swap[1]](args[0].numpy(), np.asarray))
            return args[0].copy_(swapped) if func._schema.is_mutable else swapped
        # The first product with a square result, and not the outer one that gives RoPE's angles.
        if self._score_factor and name in ("bmm", "baddbmm"):
            *added, queries, keys = args
            if queries.shape[1] == keys.shape[2] and queries.shape[2] > 1:
                args, self._score_factor = (*added, queries * self._score_factor, keys), None
        return func(*args, **(kwargs or {}))
