"""Where each architecture that has a graph keeps its modules."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Layout:
    """Where an architecture keeps its modules. Each tap is a module, the role of its input and that of its output."""

    layers: str
    final_norm: str
    attention: str
    attention_taps: tuple[tuple[str, str, str], ...]
    feed_forward_taps: tuple[tuple[str, str, str], ...]
    rotary: bool
    heads_first: frozenset[str] = frozenset({"q_rope", "k_rope", "k_cache", "v_cache"})


_DECODER = Layout(
    "layers",
    "norm",
    "self_attn",
    (
        ("input_layernorm", "", "attn_norm"),
        *((f"self_attn.{role}_proj", "", role) for role in "qkv"),
        ("self_attn.qkv_proj", "", "q k v"),
        *((f"self_attn.{role}", "", role) for role in ("q_norm", "k_norm")),
        ("self_attn.o_proj", "attn", ""),
    ),
    (
        ("post_attention_layernorm", "attn_residual", "ffn_norm"),
        ("mlp.gate_proj", "", "ffn_gate"),
        ("mlp.up_proj", "", "ffn_up"),
        ("mlp.gate_up_proj", "", "ffn_gate ffn_up"),
        ("mlp.down_proj", "ffn_act", ""),
        ("mlp.gate", "", "router"),
        ("mlp", "", "ffn_out"),
    ),
    rotary=True,
)
_GEMMA = replace(
    _DECODER,
    heads_first=_DECODER.heads_first | {"q_norm", "k_norm"},
    feed_forward_taps=(
        ("post_attention_layernorm", "", "attn_post_norm"),
        ("pre_feedforward_layernorm", "attn_residual", "ffn_norm"),
        *_DECODER.feed_forward_taps[1:],
        ("post_feedforward_layernorm", "", "ffn_post_norm"),
    ),
)
_GPT2 = Layout(
    "h",
    "ln_f",
    "attn",
    (("ln_1", "", "attn_norm"), ("attn.c_attn", "", "q k v"), ("attn.c_proj", "attn", "")),
    (
        ("ln_2", "attn_residual", "ffn_norm"),
        ("mlp.c_fc", "", "ffn_up"),
        ("mlp.c_proj", "ffn_act", ""),
        ("mlp", "", "ffn_out"),
    ),
    rotary=False,
)
_LAYOUTS = {
    "gpt2": _GPT2,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma3": replace(_GEMMA, layers="language_model.layers", final_norm="language_model.norm"),
}


def layout_of(model_type: str) -> Layout:
    """Most name their modules as Llama does."""
    return _LAYOUTS.get(model_type, _DECODER)
