"""Qwen3 with a mixture of experts."""

from layerdiff.models.builder import Builder
from layerdiff.models.decoder import Decoder
from layerdiff.models.mixture import Mixture
from layerdiff.models.windows import read_window


def build(builder: Builder) -> None:
    config = builder.config
    config.assume(sliding_window=4096, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    for key in ("max_window_layers", "intermediate_size"):
        config.get(key)  # the window holds in all layers or in none, and there may be no dense layer
    config.require("use_qk_norm", True)
    size = read_window(config)
    window = size if config.get("use_sliding_window") else None
    # A GGUF file does not say, and llama.cpp always renormalises.
    renormalised = bool(config.get("norm_topk_prob", builder.from_gguf))
    mixture = Mixture.read(config, "moe_intermediate_size", renormalised=renormalised)
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise config.refusal("mlp_only_layers")
    Decoder(
        builder,
        window=lambda layer: window,
        mixture=lambda layer: None if layer in dense or (layer + 1) % step else mixture,
        qkv_bias=bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        head_norms=True,
    ).build()
