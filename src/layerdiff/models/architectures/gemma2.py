"""Gemma 2."""

from collections.abc import Callable

from layerdiff.models.builder import Builder
from layerdiff.models.config import Config
from layerdiff.models.decoder import Decoder, read_head_size
from layerdiff.models.windows import read_sliding, read_window


def build(builder: Builder) -> None:
    config = builder.config
    config.assume(vocab_size=256_000, sliding_window=4096, attn_logit_softcapping=50, final_logit_softcapping=30)
    config.get("sliding_window_size")  # a copy that the first release had
    gemma(builder, read_pattern(config, 2), layers_of_27b=46).build()


def read_pattern(config: Config, period: int) -> Callable[[int], bool]:
    """Whether a layer slides. The last of each `period` layers does not."""
    period = config.size("sliding_window_pattern", period)
    return read_sliding(config, lambda layer: (layer + 1) % period > 0)


def gemma(builder: Builder, sliding: Callable[[int], bool], layers_of_27b: int) -> Decoder:
    """What Gemma 2 and 3 share."""
    config = builder.config
    config.assume(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, tie_word_embeddings=True)
    config.assume(num_attention_heads=8, num_key_value_heads=4, head_dim=256, hidden_activation="gelu_pytorch_tanh")
    config.get("hidden_act")  # hidden_activation is the one that counts
    width, window = config.size("hidden_size"), read_window(config)
    scalar = config.positive("query_pre_attn_scalar", 256)
    if builder.from_gguf:  # the file does not hold it, so llama.cpp goes by the number of layers
        largest = config.size("num_hidden_layers") == layers_of_27b
        scalar = width // config.size("num_attention_heads") if largest else read_head_size(config)
    return Decoder(
        builder,
        window=lambda layer: window if sliding(layer) else None,
        activation_key="hidden_activation",
        qkv_bias=bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        post_norms=True,
        norm_offset=0.0 if builder.from_gguf else 1.0,  # llama.cpp's converter adds the 1
        embedding_scale=width**0.5,
        score_scale=scalar**-0.5,
        score_cap=config.number("attn_logit_softcapping", 0) or None,
        logit_cap=config.number("final_logit_softcapping", 0) or None,
    )
