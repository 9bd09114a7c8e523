"""GPT-2."""

from layerdiff.graph.operations import Activation, Embed, Norm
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

    vocabulary, length = config.size("vocab_size", 50257), config.size("n_positions", 1024)
    table = builder.weight(builder.stem("transformer.wte", "token_embd") + ".weight", vocabulary, width)
    positions = builder.weight(builder.stem("transformer.wpe", "position_embd") + ".weight", length, width)
    stream = builder.add("embed", Embed(table, positions), width=width)
    for layer in range(config.size("n_layer", 12)):
        builder.layer = layer
        normal = norm("attn_norm", stem("ln_1", "attn_norm"), stream)
        parts, fused = dict.fromkeys("qkv", (width, heads)), [stem("attn.c_attn", "attn_qkv")]
        queries, keys, values = builder.projections(parts, fused, normal, bias=True, transposed=transposed)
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
