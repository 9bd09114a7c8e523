"""Faults in norms, and terms multiplied by the wrong constant."""

import numpy as np

from engines.planted.fault import NORMS, float32, gpt2, llama_like, plant, qwen3, two_pass_softmax

_WIDE_NORMS = "attn_norm ffn_norm final_norm"


@plant(
    "epsilon_1e-6_for_1e-5",
    "norm",
    NORMS,
    float32,
    lambda setup: setup.model.epsilon == 1e-5,
    report="ggml-org/llama.cpp/issues/2373",
)
class EpsilonOfLlama1:
    def epsilon(self, role):
        return 1e-6


@plant("epsilon_1e-2", "norm", NORMS)
class EpsilonMistyped:
    def epsilon(self, role):
        return 1e-2


@plant("epsilon_outside_the_root", "norm", NORMS, float32, lambda setup: setup.model.epsilon == 1e-5)
class EpsilonOutsideRoot:
    def inverse_deviation(self, role, mean_square):
        return 1 / (np.sqrt(mean_square) + self.epsilon(role))


@plant("norm_weight_plus_one", "norm", NORMS, report="vllm-project/vllm/pull/31464")
class NormWeightPlusOne:
    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return self.store(1 + values) if role.endswith("norm") and part == "weight" else values


@plant("final_norm_weight_minus_one", "norm", "final_norm", report="kekzl/imp/pull/1289")
class FinalNormLacksOffset:
    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return self.store(values - 1) if (role, part) == ("final_norm", "weight") else values


@plant("rms_norm_centred", "norm", NORMS, llama_like)
class RmsNormCentred:
    def centre(self, role, inputs):
        return inputs - self.mean(inputs)


@plant("layer_norm_not_centred", "norm", NORMS, gpt2)
class LayerNormNotCentred:
    def centre(self, role, inputs):
        return inputs


@plant("variance_over_n_minus_one", "norm", NORMS, gpt2, float32, also="scale")
class UnbiasedVariance:
    def mean_square(self, role, values):
        return (values * values).sum(axis=-1, keepdims=True) / (values.shape[-1] - 1)


@plant("norm_sums_without_dividing", "norm", NORMS, llama_like, also="scale")
class SumForMean:
    def mean_square(self, role, values):
        return (values * values).sum(axis=-1, keepdims=True)


@plant("head_norm_over_all_heads", "norm", "q_norm k_norm", qwen3)
class HeadNormOverAllHeads:
    def mean_square(self, role, values):
        per_head = super().mean_square(role, values)
        return per_head.mean(axis=1, keepdims=True) if role in ("q_norm", "k_norm") else per_head


@plant("norm_over_whole_call", "norm", _WIDE_NORMS, scope="calls of several tokens")
class NormOverWholeCall:
    """Written for one token, and then handed a matrix."""

    def mean_square(self, role, values):
        per_row = super().mean_square(role, values)
        return per_row.mean() if values.ndim == 2 else per_row


@plant("norm_weight_unused_in_layer_3", "norm", "ffn_norm", layers=(3,), also="weight_source missing_or_extra_op")
class NormWeightUnused:
    def weigh(self, role, unit):
        return unit if (self.layer, role) == (3, "ffn_norm") else super().weigh(role, unit)


@plant("score_scale_7_percent", "scale", "scores", report="ggml-org/llama.cpp/pull/8444")
class ScoreScaleFromWrongSize:
    def score_scale(self):
        return super().score_scale() * (256 / 224) ** 0.5


@plant("score_scale_lacks_yarn_factor", "scale", "scores", report="onnxruntime/mobius/pull/548")
class ScoreScaleTooSmall:
    def score_scale(self):
        return super().score_scale() / 1.59


@plant("score_scale_missing", "scale", "scores")
class ScoreScaleMissing:
    def score_scale(self):
        return 1.0


@plant("score_scale_from_model_width", "scale", "scores")
class ScoreScaleFromWidth:
    def score_scale(self):
        return self.model.width**-0.5


@plant("score_scale_twice_in_decode", "scale", "scores", scope="decode")
class ScoreScaleTwiceInDecode:
    def scores(self, queries, keys):
        return super().scores(queries * self.score_scale() if self.decoding else queries, keys)


@plant("score_scale_by_layer_number", "scale", "scores", gpt2, scope="all layers but the first")
class ScoreScaleByLayer:
    """An option of GPT-2 that this model has switched off."""

    def score_scale(self):
        return super().score_scale() / (self.layer + 1)


@plant("embedding_times_root_width", "scale", "embed", llama_like, report="vllm-project/vllm/pull/35026")
class EmbeddingScaled:
    """The report lost a multiplier. These models have none, so here one is gained."""

    def embed(self, ids):
        return super().embed(ids) * self.model.width**0.5


@plant("feed_forward_reduced_twice", "scale", "ffn_out", report="vllm-project/vllm/pull/49366")
class ReducedTwice:
    def linear(self, role, inputs):
        outputs = super().linear(role, inputs)
        return 2 * outputs if role == "ffn_out" else outputs


@plant("attention_branch_halved_in_layer_1", "scale", "attn_residual", layers=(1,))
class BranchAveragedOverRanks:
    def add(self, role, residual, branch):
        return super().add(role, residual, branch / 2 if (self.layer, role) == (1, "attn_residual") else branch)


@plant("logits_divided_by_temperature", "scale", "logits")
class TemperatureInPlace:
    def linear(self, role, inputs):
        outputs = super().linear(role, inputs)
        return outputs / 0.8 if role == "logits" else outputs


@plant("softmax_in_base_two", "scale", "probs", two_pass_softmax)
class SoftmaxInBaseTwo:
    """exp2 is called, but log2(e) was never folded into the scale."""

    def softmax(self, masked):
        return super().softmax(masked * np.log(2, dtype=np.float32))
