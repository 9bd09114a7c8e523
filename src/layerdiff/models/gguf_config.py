"""GGUF metadata under the names that a Hugging Face config uses."""

from typing import Any

from layerdiff.models.config import Config
from layerdiff.weights.gguf_file import GgufFile

_NAMES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SCALING_NAMES = {
    "yarn": {
        "yarn_attn_factor": "attention_factor",
        "yarn_beta_fast": "beta_fast",
        "yarn_beta_slow": "beta_slow",
        "yarn_ext_factor": "extrapolation_factor",
        "yarn_truncate": "truncate",
    },
    "longrope": {"attn_factor": "attention_factor"},
}
_GPT2_NAMES = {
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "block_count": "n_layer",
    "attention.head_count": "n_head",
}


def gguf_config(file: GgufFile, origin: str) -> Config:
    """Keys that have no counterpart keep their own name, so the graph leaves them unread and they are refused."""
    architecture = str(file.metadata.get("general.architecture"))
    prefix = f"{architecture}."
    own = Config(
        {key.removeprefix(prefix): file.metadata[key] for key in file.metadata if key.startswith(prefix)}, origin
    )
    values: dict[str, Any] = {"model_type": architecture}
    if "token_embd.weight" in file.tensors:
        values["vocab_size"] = file.tensors["token_embd.weight"].shape[0]

    rest = dict(own.values)
    # A recurrent model has no heads, and a hybrid one a count for each layer.
    if "embedding_length" in rest and isinstance(heads := rest.get("attention.head_count"), int) and heads:
        head_size = own.size("attention.key_length", own.size("embedding_length") // own.size("attention.head_count"))
        for key in ("attention.value_length", "rope.dimension_count"):
            if rest.get(key) == head_size:
                del rest[key]
        if "rope.dimension_count" in rest:
            values["partial_rotary_factor"] = own.size("rope.dimension_count") / head_size
            del rest["rope.dimension_count"]
        if architecture != "gpt2":
            values["head_dim"] = head_size
    for key in ("vocab_size", "rope.scaling.finetuned"):
        rest.pop(key, None)
    if rest.get("attention.causal"):
        del rest["attention.causal"]
    elif "attention.causal" in rest:
        raise own.refusal("attention.causal")
    if isinstance(rest.get("attention.sliding_window_pattern"), list):
        pattern = rest.pop("attention.sliding_window_pattern")
        values["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
    values |= _take_scaling(rest, "rope_factors_long.weight" in file.tensors)

    names = _NAMES | _GPT2_NAMES if architecture == "gpt2" else _NAMES
    return Config(values | {names.get(key, prefix + key): value for key, value in rest.items()}, origin)


def _take_scaling(keys: dict[str, Any], has_long_factors: bool) -> dict[str, Any]:
    """The settings of RoPE's scaling, which are removed from `keys`."""
    kind, factor = str(keys.pop("rope.scaling.type", "linear")), keys.pop("rope.scaling.factor", 0)
    length = keys.pop("rope.scaling.original_context_length", None)
    if has_long_factors:
        kind, scaling = "longrope", {"attention_factor": 1.0}
    elif kind != "none" and (factor or kind != "linear"):
        scaling = {"factor": factor}
    else:
        return {}
    for key, name in _SCALING_NAMES.get(kind, {}).items():
        if f"rope.scaling.{key}" in keys:
            scaling[name] = keys.pop(f"rope.scaling.{key}")
    original = length or keys.get("context_length") if kind in _SCALING_NAMES else None
    return {"rope_scaling": {"rope_type": kind, **scaling}, "original_max_position_embeddings": original}
