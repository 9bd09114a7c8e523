"""Phi-3, Phi-3.5 and Phi-4."""

from layerdiff.models.builder import Builder
from layerdiff.models.decoder import Decoder, read_head_size
from layerdiff.models.rope_config import read_rope, rope_settings
from layerdiff.models.windows import read_window


def build(builder: Builder) -> None:
    config = builder.config
    config.assume(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    config.get("original_max_position_embeddings")  # it matters only with LongRoPE
    for key in ("full_attn_mod", "interpolate_factor"):
        config.require(key, 1)
    settings = rope_settings(config)
    if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):  # its names in the first releases
        settings["rope_type"] = "longrope"
    rope = read_rope(builder, read_head_size(config), settings=settings, may_be_partial=True)
    window = read_window(config)
    Decoder(builder, window=lambda layer: window, rope=lambda layer: rope, fused=True).build()
