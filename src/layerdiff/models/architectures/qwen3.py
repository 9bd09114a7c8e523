"""Qwen3."""

from layerdiff.models.architectures.qwen2 import read_windows
from layerdiff.models.builder import Builder
from layerdiff.models.decoder import Decoder


def build(builder: Builder) -> None:
    config = builder.config
    config.assume(head_dim=128)
    bias = bool(config.get("attention_bias"))
    Decoder(builder, window=read_windows(config), qkv_bias=bias, output_bias=bias, head_norms=True).build()
