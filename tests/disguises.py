"""Dumps as other people's loggers write them. Shared by the tests and the benchmarks."""

import numpy as np

from engines.densities import role_of

INPUTS = ("tokens", "steps")
_WITH_HEADS = ("q", "k", "v", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache", "v_cache", "attn")


def nodes_of(dump):
    return [name for name in dump if name not in INPUTS]


def with_shuffled_axes(dump, head_size, seed=0):
    """Heads get an axis, and so does a batch of one. Each role has its axes in an order of its own."""
    generator, orders, shuffled = np.random.default_rng(seed), {}, dict(dump)
    for name in nodes_of(dump):
        values = dump[name]
        if role_of(name) in _WITH_HEADS and values.shape[1] % head_size == 0:
            values = values.reshape(len(values), -1, head_size)
        order = orders.setdefault(role_of(name), generator.permutation(values.ndim + 1))
        shuffled[name] = np.ascontiguousarray(values[None].transpose(order))
    return shuffled


def opaque(dump, ordered=True, seed=0):
    """The dump under names such as `t17`, and the node of each name.

    Unless `ordered`, neither the names nor the order of the tensors tell anything.
    """
    nodes = nodes_of(dump)
    if not ordered:
        nodes = np.random.default_rng(seed).permutation(nodes).tolist()
    truth = {f"t{index}": name for index, name in enumerate(nodes)}
    return {name: dump[name] for name in INPUTS if name in dump} | {
        label: dump[name] for label, name in truth.items()
    }, truth
