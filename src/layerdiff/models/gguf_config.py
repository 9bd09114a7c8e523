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
    "rope.freq_base": "rope_theta",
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
    if {"embedding_length", "attention.head_count"} <= rest.keys():
        head_size = own.size("attention.key_length", own.size("embedding_length") // own.size("attention.head_count"))
        for key in ("attention.value_length", "rope.dimension_count"):
            if rest.get(key) == head_size:
                del rest[key]
        if architecture != "gpt2":
            values["head_dim"] = head_size
    for key in ("vocab_size", "rope.scaling.original_context_length", "rope.scaling.finetuned"):
        rest.pop(key, None)
    if rest.get("attention.causal"):
        del rest["attention.causal"]
    elif "attention.causal" in rest:
        raise own.refusal("attention.causal")
    kind, factor = rest.pop("rope.scaling.type", "linear"), rest.pop("rope.scaling.factor", 0)
    if kind != "none" and (factor or kind != "linear"):
        values["rope_scaling"] = {"rope_type": kind, "factor": factor}

    names = _NAMES | _GPT2_NAMES if architecture == "gpt2" else _NAMES
    return Config(values | {names.get(key, prefix + key): value for key, value in rest.items()}, origin)
