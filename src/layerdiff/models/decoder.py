"""The pre-norm decoder with RoPE and a gated feed-forward block that Llama and its relatives share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from layerdiff.errors import InputError
from layerdiff.graph.operations import Activation, Embed, Norm
from layerdiff.graph.rope import Rope
from layerdiff.models.builder import Builder
from layerdiff.models.config import Config
from layerdiff.models.mixture import Mixture
from layerdiff.models.rope_config import read_rope


def read_head_size(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


@dataclass
class Decoder:
    """The fields are the ways in which architectures differ from Llama. For any other, override a method."""

    builder: Builder
    window: Callable[[int], int | None] = lambda layer: None
    rope: Callable[[int], Rope] | None = None
    """By default the one that the config describes, in every layer."""
    mixture: Callable[[int], Mixture | None] = lambda layer: None
    activation_key: str = "hidden_act"
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    fused: bool = False
    """One weight holds Q, K and V, and another the gate and up projections."""
    head_norms: bool = False
    post_norms: bool = False
    """Each branch is normalised again before it is added."""
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    score_scale: float | None = None
    """By default 1/√head size."""
    score_cap: float | None = None
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        config = self.config = self.builder.config
        self.width, self.head_size = config.size("hidden_size"), read_head_size(config)
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        if self.heads % self.kv_heads:
            raise InputError(
                f"{config.origin}: {self.heads} heads cannot share {self.kv_heads} KV heads. Correct the config."
            )
        self.activation = Activation(self.builder.activation(self.activation_key, "silu"))

    def build(self) -> None:
        builder, config = self.builder, self.config
        name = builder.stem("model.embed_tokens", "token_embd")
        table = builder.weight(f"{name}.weight", config.size("vocab_size"), self.width)
        stream = builder.add("embed", Embed(table, scale=self.embedding_scale), width=self.width)
        for layer in range(config.size("num_hidden_layers")):
            builder.layer = layer
            stream = self.layer(layer, stream)
        builder.layer = None
        normal = self.norm("final_norm", builder.stem("model.norm", "output_norm"), stream)
        builder.head(normal, table, tied_by_default=False, cap=self.logit_cap)

    def layer(self, layer: int, stream: str) -> str:
        branch = self.attention(layer, self.norm("attn_norm", self.stem("input_layernorm", "attn_norm"), stream))
        if self.post_norms:
            branch = self.norm("attn_post_norm", self.stem("post_attention_layernorm", "post_attention_norm"), branch)
        stream = self.builder.residual("attn_residual", stream, branch)

        name = self.stem("pre_feedforward_layernorm" if self.post_norms else "post_attention_layernorm", "ffn_norm")
        normal, mixture = self.norm("ffn_norm", name, stream), self.mixture(layer)
        branch = mixture.build(self.builder, normal, self.activation) if mixture else self.feed_forward(normal)
        if self.post_norms:
            branch = self.norm("ffn_post_norm", self.stem("post_feedforward_layernorm", "post_ffw_norm"), branch)
        return self.builder.residual("out", stream, branch)

    def attention(self, layer: int, source: str) -> str:
        builder, size = self.builder, self.head_size
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        stems: Sequence[str] = [self.stem(f"self_attn.{role}_proj", f"attn_{role}") for role in counts]
        fused = self.stem("self_attn.qkv_proj", "attn_qkv")
        if self.fused or (builder.from_gguf and builder.has(f"{fused}.weight")):  # the converter can fuse any model's
            stems = [fused]
        parts = {role: (count * size, count) for role, count in counts.items()}
        queries, keys, values = builder.projections(parts, stems, source, bias=self.qkv_bias)
        if self.head_norms:
            queries = self.norm("q_norm", self.stem("self_attn.q_norm", "attn_q_norm"), queries, size)
            keys = self.norm("k_norm", self.stem("self_attn.k_norm", "attn_k_norm"), keys, size)
        rope = self.rope(layer) if self.rope else read_rope(builder, size)
        queries, keys = builder.add("q_rope", rope, queries), builder.add("k_rope", rope, keys)
        scale = self.score_scale or size**-0.5
        mixed = builder.attention(queries, keys, values, scale, self.window(layer), self.score_cap)
        name = self.stem("self_attn.o_proj", "attn_output")
        return builder.linear("attn_out", name, mixed, self.width, bias=self.output_bias)

    def feed_forward(self, source: str) -> str:
        builder, bias = self.builder, self.feed_forward_bias
        stems = [self.stem("mlp.gate_proj", "ffn_gate"), self.stem("mlp.up_proj", "ffn_up")]
        stems = [self.stem("mlp.gate_up_proj", "ffn_up")] if self.fused else stems
        parts = dict.fromkeys(("ffn_gate", "ffn_up"), (self.config.size("intermediate_size"), 0))
        active = builder.add("ffn_act", self.activation, *builder.projections(parts, stems, source, bias=bias))
        return builder.linear("ffn_out", self.stem("mlp.down_proj", "ffn_down"), active, self.width, bias=bias)

    def norm(self, role: str, stem: str, source: str, size: int | None = None) -> str:
        weight = self.builder.weight(f"{stem}.weight", size or self.width)
        epsilon = self.config.number("rms_norm_eps", 1e-6)
        return self.builder.add(role, Norm(weight, epsilon, offset=self.norm_offset), source)

    def stem(self, hugging_face: str, gguf: str) -> str:
        """The file's name for a module of the current layer."""
        return self.builder.stem(f"model.layers.{{}}.{hugging_face}", f"blk.{{}}.{gguf}")
