"""Llama, SmolLM and Mistral."""

from layerdiff.models.builder import Builder
from layerdiff.models.decoder import build_decoder


def build(builder: Builder) -> None:
    config = builder.config
    mistral = config.get("model_type") == "mistral"
    # Llama has no window, so there the setting stays unread and is refused.
    windowed = (mistral or builder.from_gguf) and config.get("sliding_window", 4096 if mistral else None)
    window = config.size("sliding_window", 4096) if windowed else None
    attention_bias = not mistral and bool(config.get("attention_bias"))
    build_decoder(
        builder,
        window=lambda layer: window,
        # llama.cpp's converter reorders the rows of Q and K so that pairs are neighbours.
        pairing="adjacent" if builder.from_gguf else "halves",
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        feed_forward_bias=not mistral and bool(config.get("mlp_bias")),
    )
