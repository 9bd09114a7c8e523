"""Qwen3."""

from layerdiff.models.architectures.qwen2 import read_windows
from layerdiff.models.builder import Builder
from layerdiff.models.decoder import build_decoder


def build(builder: Builder) -> None:
    bias = bool(builder.config.get("attention_bias"))
    window = read_windows(builder.config)
    build_decoder(builder, window=window, qkv_bias=bias, output_bias=bias, head_norms=True, default_head_size=128)
