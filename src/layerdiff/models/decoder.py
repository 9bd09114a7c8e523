"""The pre-norm decoder with RoPE and a gated feed-forward block that Llama and its relatives share."""

from collections.abc import Callable

from layerdiff.errors import InputError
from layerdiff.graph.operations import Activation, Embed, Norm
from layerdiff.graph.rope import Pairing
from layerdiff.models.builder import Builder
from layerdiff.models.rope_config import read_rope


def build_decoder(
    builder: Builder,
    *,
    window: Callable[[int], int | None],
    pairing: Pairing = "halves",
    qkv_bias: bool = False,
    output_bias: bool = False,
    feed_forward_bias: bool = False,
    head_norms: bool = False,
    default_head_size: int | None = None,
) -> None:
    config = builder.config
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"{config.origin}: {heads} heads cannot share {kv_heads} KV heads. Correct the config.")
    head_size = config.size("head_dim", default_head_size or width // heads)
    epsilon = config.number("rms_norm_eps", 1e-6)
    activation = Activation(builder.activation("hidden_act", "silu"))
    rope = read_rope(builder, head_size, pairing)

    def stem(hugging_face: str, gguf: str) -> str:
        return builder.stem(f"model.layers.{{}}.{hugging_face}", f"blk.{{}}.{gguf}")

    def norm(role: str, name: str, source: str, size: int = width) -> str:
        return builder.add(role, Norm(builder.weight(f"{name}.weight", size), epsilon), source)

    def project(role: str, source: str, count: int) -> str:
        name = stem(f"self_attn.{role}_proj", f"attn_{role}")
        return builder.linear(role, name, source, count * head_size, bias=qkv_bias, heads=count)

    def feed_forward(role: str, part: str, source: str, size: int) -> str:
        return builder.linear(role, stem(f"mlp.{part}_proj", f"ffn_{part}"), source, size, bias=feed_forward_bias)

    table = builder.weight(
        builder.stem("model.embed_tokens", "token_embd") + ".weight", config.size("vocab_size"), width
    )
    stream = builder.add("embed", Embed(table), width=width)
    for layer in range(config.size("num_hidden_layers")):
        builder.layer = layer
        normal = norm("attn_norm", stem("input_layernorm", "attn_norm"), stream)
        queries, keys = project("q", normal, heads), project("k", normal, kv_heads)
        values = project("v", normal, kv_heads)
        if head_norms:
            queries = norm("q_norm", stem("self_attn.q_norm", "attn_q_norm"), queries, head_size)
            keys = norm("k_norm", stem("self_attn.k_norm", "attn_k_norm"), keys, head_size)
        queries, keys = builder.add("q_rope", rope, queries), builder.add("k_rope", rope, keys)
        mixed = builder.attention(queries, keys, values, head_size**-0.5, window(layer))
        branch = builder.linear("attn_out", stem("self_attn.o_proj", "attn_output"), mixed, width, bias=output_bias)
        stream = builder.residual("attn_residual", stream, branch)

        normal = norm("ffn_norm", stem("post_attention_layernorm", "ffn_norm"), stream)
        gate, up = feed_forward("ffn_gate", "gate", normal, inner), feed_forward("ffn_up", "up", normal, inner)
        branch = feed_forward("ffn_out", "down", builder.add("ffn_act", activation, gate, up), width)
        stream = builder.residual("out", stream, branch)
    builder.layer = None
    builder.head(norm("final_norm", builder.stem("model.norm", "output_norm"), stream), table, tied_by_default=False)
