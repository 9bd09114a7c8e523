"""The hyperparameters of a model, read from its config.json."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    family: str  # the config's model_type
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    epsilon: float
    tied: bool
    rope_base: float | None = None  # None where positions are learnt
    llama3_scaling: dict | None = None
    window: int | None = None


def read_settings(folder):
    """Of a model that the plain engine runs."""
    config = read_config(folder)
    if config["model_type"] not in ("gpt2", "llama", "mistral", "qwen2", "qwen3"):
        raise ValueError(f"the plain engine does not run {config['model_type']}")
    if (kind := global_rope(config).get("rope_type", "default")) not in ("default", "llama3"):
        raise ValueError(f"the plain engine has no {kind} RoPE scaling")
    return settings_of(config)


def read_config(folder):
    config = json.loads((Path(folder) / "config.json").read_text())
    return config.get("text_config", config)


def global_rope(config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return rope.get("full_attention", rope)


def settings_of(config):
    family, rope = config["model_type"], global_rope(config)
    if family == "gpt2":
        return _gpt2_settings(config)
    heads = config["num_attention_heads"]
    return Settings(
        family=family,
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        feed_forward=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or config["hidden_size"] // heads,
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
        epsilon=config["rms_norm_eps"],
        tied=config.get("tie_word_embeddings", False),
        rope_base=float(rope.get("rope_theta") or config.get("rope_theta", 1e4)),
        llama3_scaling=rope if rope.get("rope_type") == "llama3" else None,
        window=config.get("sliding_window") if family not in ("llama", "qwen2", "qwen3") else None,
    )


def _gpt2_settings(config):
    return Settings(
        family="gpt2",
        layers=config["n_layer"],
        width=config["n_embd"],
        feed_forward=config.get("n_inner") or 4 * config["n_embd"],
        heads=config["n_head"],
        kv_heads=config["n_head"],
        head_size=config["n_embd"] // config["n_head"],
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        epsilon=config["layer_norm_epsilon"],
        tied=config.get("tie_word_embeddings", True),
    )
