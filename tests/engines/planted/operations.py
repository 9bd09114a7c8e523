"""Operations that are missing, extra, of the wrong sort, or fed the wrong tensor."""

import math

import numpy as np

from engines.planted.fault import ROPE, float32, gpt2, llama_like, plant, qwen3, two_pass_softmax

_MISSING = "missing_or_extra_op"


@plant("head_norms_skipped", _MISSING, "q_norm k_norm", qwen3, report="vllm-project/vllm-metal/pull/659")
class HeadNormsSkipped:
    def norm_heads(self, role, rows):
        return rows


@plant("head_norms_after_rope", _MISSING, ROPE, qwen3, report="vllm-project/vllm-metal/pull/659")
class HeadNormsAfterRope:
    """One kernel rotates and then norms, so the dump has no `q_norm` or `k_norm`."""

    def norm_heads(self, role, rows):
        return rows

    def record(self, role, values):
        if role not in ("q_norm", "k_norm"):
            super().record(role, values)

    def rope(self, role, rows):
        return super().norm_heads(role.replace("rope", "norm"), self.intermediate(super().rope(role, rows)))


@plant("rope_skipped_in_layer_3", _MISSING, ROPE, llama_like, layers=(3,), also="position rope_frequency")
class RopeSkipped:
    def rope(self, role, rows):
        return rows if self.layer == 3 else super().rope(role, rows)


@plant("keys_rotated_twice", _MISSING, "k_rope", llama_like, also="position rope_frequency")
class KeysRotatedTwice:
    def rope(self, role, rows):
        rows = super().rope(role, rows)
        return super().rope(role, self.intermediate(rows)) if role == "k_rope" else rows


@plant("values_rotated", _MISSING, "v_cache", llama_like)
class ValuesRotated:
    def through_cache(self, role, rows):
        return super().through_cache(role, self.rope(role, rows) if role == "v_cache" else rows)


@plant("final_norm_skipped", _MISSING, "final_norm", also="norm")
class FinalNormSkipped:
    def norm(self, role, inputs):
        return inputs if role == "final_norm" else super().norm(role, inputs)


@plant("final_norm_applied_twice", _MISSING, "final_norm", also="norm")
class FinalNormTwice:
    def norm(self, role, inputs):
        outputs = super().norm(role, inputs)
        return super().norm(role, self.store(outputs)) if role == "final_norm" else outputs


@plant("attention_residual_missing", _MISSING, "attn_residual")
class ResidualMissing:
    def add(self, role, residual, branch):
        return branch if role == "attn_residual" else super().add(role, residual, branch)


@plant("feed_forward_not_added_in_layer_2", _MISSING, "out", layers=(2,))
class BranchNotAdded:
    def add(self, role, residual, branch):
        return residual if (self.layer, role) == (2, "out") else super().add(role, residual, branch)


@plant("position_embedding_missing", _MISSING, "embed", gpt2, also="position weight_source")
class PositionEmbeddingMissing:
    def embed(self, ids):
        return self.parameter("embed")[ids]


# These models have no caps and no sinks, so the next three faults gain what the reported engines lost.
@plant("scores_soft_capped", _MISSING, "scores", report="sgl-project/sglang/issues/33915")
class ScoresCapped:
    def scores(self, queries, keys):
        return 10 * np.tanh(super().scores(queries, keys) / 10)


@plant("logits_soft_capped", _MISSING, "logits", float32)
class LogitsCapped:
    def linear(self, role, inputs):
        outputs = super().linear(role, inputs)
        return 30 * np.tanh(outputs / 30) if role == "logits" else outputs


@plant(
    "zero_sink_in_prefill",
    _MISSING,
    "probs",
    two_pass_softmax,
    scope="calls of several tokens",
    report="vllm-project/vllm/pull/52148",
)
class SinkInPrefill:
    def softmax(self, masked):
        if self.decoding:
            return super().softmax(masked)
        return super().softmax(np.pad(masked, ((0, 0), (0, 0), (0, 1))))[..., :-1]


@plant("softmax_not_normalised", _MISSING, "probs", two_pass_softmax)
class SoftmaxNotNormalised:
    def softmax(self, masked):
        return np.exp(masked - masked.max(axis=-1, keepdims=True))


@plant("silu_for_gelu", "activation", "ffn_act", gpt2, report="huggingface/candle/pull/3747")
class SiluForGelu:
    def activate(self, values):
        return self.silu(values)


@plant("exact_gelu_for_tanh_gelu", "activation", "ffn_act", gpt2, float32, report="google/gemma_pytorch/pull/37")
class ExactGelu:
    def activate(self, values):
        return 0.5 * values * (1 + np.vectorize(math.erf, otypes=[np.float32])(values / math.sqrt(2)))


@plant("quick_gelu_for_tanh_gelu", "activation", "ffn_act", gpt2, lambda setup: setup.rounding.working != "bfloat16")
class QuickGelu:
    def activate(self, values):
        return values / (1 + np.exp(-1.702 * values))


@plant("gelu_for_silu", "activation", "ffn_act", llama_like)
class GeluForSilu:
    def activate(self, values):
        return self.gelu_tanh(values)


@plant("relu_in_layer_1", "activation", "ffn_act", layers=(1,))
class ReluInOneLayer:
    def activate(self, values):
        return np.maximum(values, 0) if self.layer == 1 else super().activate(values)


@plant("squared_relu", "activation", "ffn_act")
class SquaredRelu:
    def activate(self, values):
        return np.maximum(values, 0) ** 2


@plant("sigmoid_for_silu", "activation", "ffn_act", llama_like)
class SigmoidForSilu:
    def silu(self, values):
        return 1 / (1 + np.exp(-values))


@plant("activation_on_up", "wiring", "ffn_act", llama_like, also="activation")
class ActivationOnUp:
    def gated(self, gate, up):
        return super().gated(up, gate)


@plant("residual_taken_after_norm", "wiring", "attn_residual")
class NormInPlace:
    def add(self, role, residual, branch):
        return super().add(role, self.buffers["attn_norm"] if role == "attn_residual" else residual, branch)


@plant("second_residual_from_layer_input", "wiring", "out")
class ResidualNotUpdated:
    def add(self, role, residual, branch):
        return super().add(role, self.buffers["input"] if role == "out" else residual, branch)


@plant("ffn_norm_reads_layer_input", "wiring", "ffn_norm")
class ParallelBlock:
    def norm(self, role, inputs):
        return super().norm(role, self.buffers["input"] if role == "ffn_norm" else inputs)


@plant("value_projection_reads_unnormed_input", "wiring", "v")
class ValuesFromUnnormedInput:
    def linear(self, role, inputs):
        return super().linear(role, self.buffers["input"] if role == "v" else inputs)


@plant("up_projection_reads_attention_norm_in_layer_2", "wiring", "ffn_up", layers=(2,))
class StaleNormBuffer:
    def linear(self, role, inputs):
        return super().linear(role, self.buffers["attn_norm"] if (self.layer, role) == (2, "ffn_up") else inputs)


@plant("head_reads_unnormed_state", "wiring", "logits")
class HeadReadsUnnormedState:
    def linear(self, role, inputs):
        return super().linear(role, self.buffers["out"] if role == "logits" else inputs)


@plant("scores_from_unrotated_queries", "wiring", "scores", llama_like)
class RopeOutputUnused:
    def scores(self, queries, keys):
        unrotated = self.buffers["q_norm" if self.model.family == "qwen3" else "q"]
        return super().scores(self.split_heads(unrotated), keys)
