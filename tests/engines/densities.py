"""Cut a full dump down to what real captures hold."""

import numpy as np

DENSITIES = ("full", "modules", "no_scores", "layers", "logits", "last_logits", "last_token", "cut")

_INPUTS = ("tokens", "steps")
_DROPPED = {
    "full": (),
    "modules": ("q_rope", "k_rope", "k_cache", "v_cache", "scores", "probs", "attn"),
    "no_scores": ("k_cache", "v_cache", "scores", "probs"),
    "last_token": ("scores", "probs"),
    "cut": ("scores", "probs"),
}
_KEPT = {"layers": ("embed", "out", "final_norm", "logits"), "logits": ("logits",), "last_logits": ("logits",)}


def role_of(name):
    """A node's name without its layer."""
    return name.rpartition(".")[2]


def thin(dump, density):
    """The part of `dump` that a capture of this density holds. `tokens` and `steps` are always whole."""
    nodes = {name: values for name, values in dump.items() if name not in _INPUTS}
    if density in _KEPT:
        nodes = {name: values for name, values in nodes.items() if role_of(name) in _KEPT[density]}
    else:
        nodes = {name: values for name, values in nodes.items() if role_of(name) not in _DROPPED[density]}
    if density in ("last_logits", "last_token"):
        last_rows = np.flatnonzero(np.diff(dump["steps"], append=-1))
        nodes = {name: values[last_rows] for name, values in nodes.items()}
    if density == "cut":
        nodes = {name: values[:, :16].copy() for name, values in nodes.items()}
    return {name: dump[name] for name in _INPUTS} | nodes
