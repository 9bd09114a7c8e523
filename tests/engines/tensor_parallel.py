"""The plain engine on several ranks, each a thread that dumps what such a rank would hold."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from engines.plain_engine import Engine

_BY_OUTPUT = ("q", "k", "v", "ffn_gate", "ffn_up", "logits")
_BY_INPUT = ("attn_out", "ffn_out")
_KEYS_AND_VALUES = ("k", "v", "k_norm", "k_rope", "k_cache", "v_cache")
_DIVIDED = (*_BY_OUTPUT, *_KEYS_AND_VALUES, "q_norm", "q_rope", "attn", "ffn_act")


class Group:
    def __init__(self, size):
        self.size, self._barrier, self._posted = size, threading.Barrier(size, timeout=60), [None] * size

    def gather(self, rank, values):
        self._posted[rank] = values
        self._barrier.wait()
        everyone = list(self._posted)
        self._barrier.wait()
        return everyone


class Rank(Engine):
    """It holds all heads so that it can use the plain kernels, but each head is made by the rank that owns it."""

    bias = "first rank"  # or "after the sum", or "every rank"
    dumps_partials = True
    sums_in_own_order = False

    def reduces(self, role):
        return True

    def share(self, role, width, rank):
        pieces = min(self.group.size, self.model.kv_heads) if role in _KEYS_AND_VALUES else self.group.size
        piece = rank * pieces // self.group.size
        return slice(piece * width // pieces, (piece + 1) * width // pieces)

    def linear(self, role, inputs):
        if role in _BY_OUTPUT:
            whole = super().linear(role, inputs)
            joined = np.empty_like(whole)
            for rank, values in enumerate(self.group.gather(self.rank, whole)):
                joined[:, self.share(role, whole.shape[1], rank)] = values[:, self.share(role, whole.shape[1], rank)]
            return joined
        own = self.share(role, inputs.shape[1], self.rank)
        partial = self.project(role, inputs[:, own], self.parameter(role)[:, own])
        if self.bias == "every rank" or (self.bias == "first rank" and self.rank == 0):
            partial = self.add_bias(role, partial)
        self.partial = self.store(partial)
        terms = self.group.gather(self.rank, self.partial)
        if not self.reduces(role):
            return self.partial
        total = np.float32(0)
        for term in np.roll(terms, self.rank * self.sums_in_own_order, axis=0):
            total = self.store(total + term)
        return self.add_bias(role, total) if self.bias == "after the sum" else total

    def record(self, role, values):
        if role in ("scores", "probs"):
            values = values[self.share(role, len(values), self.rank)]
        elif role in _DIVIDED:
            values = values[:, self.share(role, values.shape[1], self.rank)]
        super().record(role, self.partial if role in _BY_INPUT and self.dumps_partials else values)


def run_ranks(folder, size, calls, rounding=None, faults=lambda rank: (), **behaviour):
    """The dump of each rank. `behaviour` overrides attributes and methods of `Rank`."""
    group = Group(size)
    engines = [
        type("Rank", (Rank,), {"group": group, "rank": rank, **behaviour})(folder, rounding, faults(rank))
        for rank in range(size)
    ]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda engine: engine.run(calls), engines))
