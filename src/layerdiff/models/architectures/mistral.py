"""Mistral."""

from layerdiff.models.builder import Builder
from layerdiff.models.decoder import Decoder
from layerdiff.models.windows import read_window


def build(builder: Builder) -> None:
    builder.config.assume(sliding_window=4096)
    window = read_window(builder.config)
    Decoder(builder, window=lambda layer: window).build()
