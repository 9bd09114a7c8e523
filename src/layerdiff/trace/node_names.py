"""What can be told from a node's name with no model at hand."""

import re
from collections.abc import Iterable

ROLES = (
    *("attn_norm", "q", "k", "v", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache", "v_cache", "scores", "probs"),
    *("attn", "attn_out", "attn_post_norm", "attn_residual", "ffn_norm", "router", "experts", "expert_weights"),
    *("ffn_gate", "ffn_up", "ffn_act", "ffn_out", "ffn_post_norm", "out"),
)
_OUTSIDE_LAYERS = {"embed": (-1, 0)} | {
    name: (1 << 30, index) for index, name in enumerate(("final_norm", "logits", "token_probs", "next_token"))
}
_IN_LAYER = re.compile(rf"layers\.([0-9]{{1,9}})\.({'|'.join(ROLES)})")

INPUT_NAMES = ("tokens", "steps")


def execution_key(name: str) -> tuple[int, int] | None:
    """Sorts node names in order of execution. None for a name that is not a node's."""
    match = _IN_LAYER.fullmatch(name)
    return (int(match[1]), ROLES.index(match[2])) if match else _OUTSIDE_LAYERS.get(name)


def node_role(name: str) -> str:
    """A node's name without its layer. Empty for a name that is not a node's."""
    return name.rpartition(".")[2] if execution_key(name) else ""


def layers_among(names: Iterable[str]) -> range:
    """From the lowest layer that the names have to the highest."""
    layers = [int(match[1]) for match in map(_IN_LAYER.fullmatch, names) if match]
    return range(min(layers, default=0), max(layers, default=-1) + 1)


def one_layer_earlier(name: str) -> str:
    match = _IN_LAYER.fullmatch(name)
    return f"layers.{int(match[1]) - 1}.{match[2]}" if match else name


def natural_key(name: str) -> list[str | int]:
    """Sorts `layer2` before `layer10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]
