"""GPT-2."""

from dataclasses import replace

from layerdiff.graph.operations import Activation, Embed, Linear, Norm
from layerdiff.models.builder import Builder


def build(builder: Builder) -> None:
    config = builder.config
    width, heads = config.size("n_embd", 768), config.size("n_head", 12)
    if width % heads:
        raise config.refusal("n_head")
    inner = config.size("n_inner", 4 * width)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    activation = Activation(builder.activation("activation_function", "gelu_new"))
    scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    by_layer = config.get("scale_attn_by_inverse_layer_idx")
    transposed = not builder.from_gguf  # Conv1D stores [inputs, outputs]; the converter turns it round

    def stem(hugging_face: str, gguf: str) -> str:
        return builder.stem(f"transformer.h.{{}}.{hugging_face}", f"blk.{{}}.{gguf}")

    def norm(role: str, name: str, source: str) -> str:
        weight, bias = builder.weight(f"{name}.weight", width), builder.weight(f"{name}.bias", width)
        return builder.add(role, Norm(weight, epsilon, bias, centred=True), source)

    def linear(role: str, name: str, source: str, size: int) -> str:
        return builder.linear(role, name, source, size, bias=True, transposed=transposed)

    def part_of_fused(index: int, source: str) -> str:
        name = stem("attn.c_attn", "attn_qkv")
        weight = builder.weight(f"{name}.weight", 3 * width, width, transposed=transposed)
        bias = builder.weight(f"{name}.bias", 3 * width)
        first = index * width
        part = Linear(replace(weight, shape=(width, width), first=first), replace(bias, shape=(width,), first=first))
        return builder.add("qkv"[index], part, source, width=width, heads=heads)

    vocabulary, length = config.size("vocab_size", 50257), config.size("n_positions", 1024)
    table = builder.weight(builder.stem("transformer.wte", "token_embd") + ".weight", vocabulary, width)
    positions = builder.weight(builder.stem("transformer.wpe", "position_embd") + ".weight", length, width)
    stream = builder.add("embed", Embed(table, positions), width=width)
    for layer in range(config.size("n_layer", 12)):
        builder.layer = layer
        normal = norm("attn_norm", stem("ln_1", "attn_norm"), stream)
        queries, keys, values = (part_of_fused(index, normal) for index in range(3))
        mixed = builder.attention(queries, keys, values, scale / (layer + 1) if by_layer else scale)
        branch = linear("attn_out", stem("attn.c_proj", "attn_output"), mixed, width)
        stream = builder.residual("attn_residual", stream, branch)

        up = linear("ffn_up", stem("mlp.c_fc", "ffn_up"), norm("ffn_norm", stem("ln_2", "ffn_norm"), stream), inner)
        branch = linear("ffn_out", stem("mlp.c_proj", "ffn_down"), builder.add("ffn_act", activation, up), width)
        stream = builder.residual("out", stream, branch)
    builder.layer = None
    builder.head(
        norm("final_norm", builder.stem("transformer.ln_f", "output_norm"), stream), table, tied_by_default=True
    )
