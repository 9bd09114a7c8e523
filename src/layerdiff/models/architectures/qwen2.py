"""Qwen2 and Qwen2.5."""

from collections.abc import Callable

from layerdiff.models.builder import Builder
from layerdiff.models.config import Config
from layerdiff.models.decoder import build_decoder


def build(builder: Builder) -> None:
    build_decoder(builder, window=read_windows(builder.config), qkv_bias=True)


def read_windows(config: Config) -> Callable[[int], int | None]:
    """The sliding window of each layer."""
    size, first = config.get("sliding_window", 4096), config.number("max_window_layers", 28)
    window = config.size("sliding_window", 4096) if config.get("use_sliding_window") and size else None
    kinds = config.get("layer_types")
    if kinds is None:
        return lambda layer: window if layer >= first else None
    known = isinstance(kinds, list) and all(kind in ("full_attention", "sliding_attention") for kind in kinds)
    if not known or len(kinds) < config.size("num_hidden_layers"):
        raise config.refusal("layer_types")
    return lambda layer: window if kinds[layer] == "sliding_attention" else None
