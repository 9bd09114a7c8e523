"""Gemma 3 without its vision tower."""

from dataclasses import replace

from layerdiff.graph.rope import Rope
from layerdiff.models.architectures.gemma2 import gemma, read_pattern
from layerdiff.models.builder import Builder
from layerdiff.models.rope_config import read_rope, rope_settings


def build(builder: Builder) -> None:
    config = builder.config
    config.require("attn_logit_softcapping", None)
    if not builder.from_gguf:
        config.assume(vocab_size=262_208, sliding_window=4096)
    sliding = read_pattern(config, 6 if config.get("sliding_window") else 1)
    decoder = gemma(builder, sliding, layers_of_27b=62)
    settings = rope_settings(config)
    if settings.keys().isdisjoint(("full_attention", "sliding_attention")):
        settings = {"full_attention": settings}  # in older files, only the global layers are scaled

    def rope(kind: str, key: str, base: float) -> Rope:
        own = settings.get(kind) or {}
        if not isinstance(own, dict):
            raise config.refusal("rope_parameters")
        return read_rope(builder, decoder.head_size, settings={"rope_theta": config.number(key, base)} | own)

    near, far = rope("sliding_attention", "rope_local_base_freq", 1e4), rope("full_attention", "rope_theta", 1e6)
    replace(decoder, rope=lambda layer: near if sliding(layer) else far, head_norms=True).build()
