"""Llama and SmolLM. In GGUF files, Mistral and Mixtral are Llamas too."""

from layerdiff.models.builder import Builder
from layerdiff.models.decoder import Decoder, read_head_size
from layerdiff.models.mixture import Mixture
from layerdiff.models.rope_config import read_rope
from layerdiff.models.windows import read_window


def build(builder: Builder) -> None:
    config = builder.config
    # Llama has no window and no experts, so there those settings stay unread and are refused.
    window = read_window(config) if builder.from_gguf else None
    sparse = builder.from_gguf and config.get("num_local_experts")
    mixture = Mixture.read(config, "intermediate_size", renormalised=True) if sparse else None
    # llama.cpp's converter reorders the rows of Q and K so that pairs are neighbours.
    rope = read_rope(builder, read_head_size(config), "adjacent" if builder.from_gguf else "halves")
    Decoder(
        builder,
        window=lambda layer: window,
        rope=lambda layer: rope,
        mixture=lambda layer: mixture,
        qkv_bias=bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        feed_forward_bias=bool(config.get("mlp_bias")),
    ).build()
