"""Mixtral."""

from layerdiff.models.builder import Builder
from layerdiff.models.decoder import Decoder
from layerdiff.models.mixture import Mixture
from layerdiff.models.windows import read_window


def build(builder: Builder) -> None:
    config = builder.config
    config.assume(rope_theta=1e6, rms_norm_eps=1e-5, num_key_value_heads=8, num_local_experts=8, num_experts_per_tok=2)
    window, mixture = read_window(config), Mixture.read(config, "intermediate_size", renormalised=True)
    Decoder(builder, window=lambda layer: window, mixture=lambda layer: mixture).build()
