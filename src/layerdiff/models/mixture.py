"""A feed-forward block that is a mixture of experts, in each of the ways that files store one."""

from dataclasses import dataclass, replace

from layerdiff.graph.experts import Choose, Expert, Experts, Weigh
from layerdiff.graph.operations import Activation, Linear
from layerdiff.models.builder import Builder
from layerdiff.models.config import Config
from layerdiff.weights.stacks import slice_name

_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int
    inner: int
    renormalised: bool
    score: str = "softmax"

    @classmethod
    def read(cls, config: Config, inner_key: str, *, renormalised: bool) -> "Mixture":
        for key in ("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"):
            config.get(key)  # for training
        config.get("num_experts")
        experts = config.size("num_local_experts" if config.get("num_local_experts") else "num_experts")
        if config.size("num_experts_per_tok") > experts:
            raise config.refusal("num_experts_per_tok")
        return cls(experts, config.size("num_experts_per_tok"), config.size(inner_key), renormalised)

    def build(self, builder: Builder, source: str, activation: Activation) -> str:
        stem = builder.stem("model.layers.{}.block_sparse_moe.gate", "blk.{}.ffn_gate_inp")
        if not builder.has(f"{stem}.weight"):
            stem = builder.stem("model.layers.{}.mlp.gate", "blk.{}.ffn_gate_inp")
        logits = builder.linear("router", stem, source, self.experts, bias=False)
        chosen = builder.add("experts", Choose(self.chosen), logits)
        weights = builder.add("expert_weights", Weigh(self.score, self.renormalised), logits, chosen)
        block, width = stem.rpartition(".")[0], builder.config.size("hidden_size")

        def expert(index: int) -> Expert:
            gate, up, down = (self._projection(builder, block, index, part, width) for part in _MIXTRAL_NAMES)
            return Expert(gate, up, activation, down)

        return builder.add("ffn_out", Experts(tuple(map(expert, range(self.experts)))), source, weights)

    def _projection(self, builder: Builder, block: str, index: int, part: str, width: int) -> Linear:
        shape = (width, self.inner) if part == "down" else (self.inner, width)
        fused = f"{block}.ffn_gate_up_exps.weight" if builder.from_gguf else f"{block}.experts.gate_up_proj"
        if part != "down" and builder.has(fused):
            both = builder.weight(slice_name(fused, index), 2 * self.inner, width)
            return Linear(replace(both, shape=shape, first=self.inner * (part == "up")))
        if builder.from_gguf:
            name = slice_name(f"{block}.ffn_{part}_exps.weight", index)
        elif builder.has(fused):
            name = slice_name(f"{block}.experts.down_proj", index)
        else:
            module = _MIXTRAL_NAMES[part] if block.endswith("block_sparse_moe") else f"{part}_proj"
            name = f"{block}.experts.{index}.{module}.weight"
        return Linear(builder.weight(name, *shape))
