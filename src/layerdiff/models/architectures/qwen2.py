"""Qwen2 and Qwen2.5."""

from collections.abc import Callable

from layerdiff.models.builder import Builder
from layerdiff.models.config import Config
from layerdiff.models.decoder import Decoder
from layerdiff.models.windows import read_sliding, read_window


def build(builder: Builder) -> None:
    Decoder(builder, window=read_windows(builder.config), qkv_bias=True).build()


def read_windows(config: Config) -> Callable[[int], int | None]:
    """The sliding window of each layer."""
    config.assume(sliding_window=4096)
    size, first = read_window(config), config.number("max_window_layers", 28)
    window = size if config.get("use_sliding_window") else None
    sliding = read_sliding(config, lambda layer: layer >= first)
    return lambda layer: window if sliding(layer) else None
