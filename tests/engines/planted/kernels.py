"""Faults inside kernels: harmful rounding, overflow, and errors of tiles, tails and strides."""

import numpy as np

from engines.planted.fault import (
    NORMS,
    PROJECTIONS,
    ROPE,
    float32,
    llama_like,
    overflowing,
    plant,
    two_pass_softmax,
)
from engines.rounding import round_to


@plant("rope_angles_in_bfloat16", "precision", ROPE, llama_like)
class AnglesInBfloat16:
    def angles(self, role, positions):
        return round_to(super().angles(role, positions), "bfloat16")


@plant("rope_angles_in_float16", "precision", ROPE, llama_like, lambda setup: setup.rounding.working != "bfloat16")
class AnglesInFloat16:
    def angles(self, role, positions):
        return round_to(super().angles(role, positions), "float16")


@plant(
    "rope_frequencies_in_bfloat16",
    "precision",
    ROPE,
    llama_like,
    lambda setup: setup.rounding.working != "bfloat16",
    also="rope_frequency",
)
class FrequenciesInBfloat16:
    """The table of frequencies was cast along with the weights."""

    def frequencies(self):
        return round_to(super().frequencies(), "bfloat16")


# A fault that overflows leaves NaN in every later node; its roles say where the first one is made.
@plant("scores_overflow_float16", "precision", "scores", overflowing, report="ggml-org/llama.cpp/issues/7805")
class ScoresInFloat16:
    def dot_products(self, queries, keys):
        return round_to(super().dot_products(queries, keys), "float16")


@plant(
    "residual_overflows_float16",
    "precision",
    "attn_residual out",
    overflowing,
    report="huggingface/transformers/pull/37226",
)
class ResidualInFloat16:
    def add(self, role, residual, branch):
        return round_to(super().add(role, residual, branch), "float16")


@plant("norm_squares_overflow_float16", "precision", NORMS, overflowing)
class SquaresInFloat16:
    def mean_square(self, role, values):
        return self.mean(round_to(values * values, "float16"))


@plant("softmax_without_maximum", "precision", "probs", overflowing, two_pass_softmax, layers=(1,))
class NaiveSoftmax:
    def softmax(self, masked):
        weights = np.exp(masked)
        return weights / weights.sum(axis=-1, keepdims=True)


@plant("down_sum_kept_in_float16", "precision", "ffn_out", float32, report="ggml-org/llama.cpp/pull/13607")
class RunningSumInFloat16:
    def project(self, role, inputs, weight):
        if role != "ffn_out":
            return super().project(role, inputs, weight)
        total = np.float32(0)
        for first in range(0, inputs.shape[1], 16):
            total = round_to(total + inputs[:, first : first + 16] @ weight[:, first : first + 16].T, "float16")
        return total


@plant("norm_weight_applied_in_bfloat16", "precision", NORMS, float32, report="huggingface/transformers/pull/29402")
class NormWeightInBfloat16:
    def weigh(self, role, unit):
        return round_to(unit, "bfloat16") * round_to(self.parameter(role), "bfloat16")


@plant("probabilities_in_float8", "precision", "attn", two_pass_softmax)
class UnscaledFloat8Probabilities:
    """With no scale, small probabilities become zero."""

    def mix(self, probabilities, values):
        return super().mix(round_to(probabilities, "float8"), values)


@plant("scores_zero_from_key_48", "kernel", "scores", scope="positions from 48", report="ROCm/aiter/pull/4774")
class BlockAddressOverflows:
    def dot_products(self, queries, keys):
        products = super().dot_products(queries, keys)
        products[..., 48:] = 0
        return products


@plant("down_sum_drops_tail", "kernel", "ffn_out", lambda setup: setup.model.feed_forward % 320 > 0)
class TailDropped:
    def project(self, role, inputs, weight):
        terms = inputs.shape[1] // 320 * 320 if role == "ffn_out" else inputs.shape[1]
        return super().project(role, inputs[:, :terms], weight[:, :terms])


@plant("down_sum_stops_at_model_width", "kernel", "ffn_out")
class WrongLoopBound:
    def project(self, role, inputs, weight):
        terms = self.model.width if role == "ffn_out" else inputs.shape[1]
        return super().project(role, inputs[:, :terms], weight[:, :terms])


@plant("decode_sums_drop_last_term", "kernel", f"{PROJECTIONS} logits", scope="decode")
class LastTermDropped:
    def project(self, role, inputs, weight):
        terms = inputs.shape[1] - self.decoding
        return super().project(role, inputs[:, :terms], weight[:, :terms])


@plant("output_projection_lacks_all_reduce", "kernel", "attn_out")
class OnlyFirstRank:
    def project(self, role, inputs, weight):
        terms = inputs.shape[1] // 2 if role == "attn_out" else inputs.shape[1]
        return super().project(role, inputs[:, :terms], weight[:, :terms])


@plant("up_tail_rows_unwritten", "kernel", "ffn_up", scope="the last rows of calls of several tokens")
class GridRoundedDown:
    def project(self, role, inputs, weight):
        outputs = super().project(role, inputs, weight)
        if role == "ffn_up" and self.count > 1:
            outputs[self.count // 16 * 16 :] = 0
        return outputs


@plant("last_logits_unwritten", "kernel", "logits")
class VocabularyTailUnwritten:
    def project(self, role, inputs, weight):
        outputs = super().project(role, inputs, weight)
        if role == "logits":
            outputs[:, (len(weight) - 1) // 96 * 96 :] = 0
        return outputs


@plant("accumulator_not_cleared_in_layer_1", "kernel", "ffn_out", layers=(1,), also="wiring")
class BetaIsOne:
    """The product is added to what the layer before left in the buffer."""

    def project(self, role, inputs, weight):
        outputs = super().project(role, inputs, weight)
        return outputs + self.buffers[role] if (self.layer, role) == (1, "ffn_out") else outputs


@plant("norm_reduces_first_warp_only", "kernel", "attn_norm ffn_norm final_norm", also="norm")
class FirstWarpOnly:
    def mean_square(self, role, values):
        if values.ndim == 3:  # the norms of heads have a kernel of their own
            return super().mean_square(role, values)
        return (values[:, :32] ** 2).sum(axis=-1, keepdims=True) / values.shape[-1]


@plant("softmax_normalised_by_tile", "kernel", "probs", two_pass_softmax, scope="positions from 32")
class TilesNeverMerged:
    def softmax(self, masked):
        softmax = super().softmax
        tiles = [softmax(masked[..., first : first + 32]) for first in range(0, masked.shape[-1], 32)]
        return np.nan_to_num(np.concatenate(tiles, axis=-1))  # a wholly masked tile is skipped


@plant("mix_stops_after_40_keys", "kernel", "attn", two_pass_softmax, scope="positions from 40")
class OneThreadPerKey:
    def mix(self, probabilities, values):
        return super().mix(probabilities[..., :40], values[:, :40])


@plant("last_head_unwritten", "kernel", "attn", scope="the last head")
class LastHeadUnwritten:
    def merge_heads(self, heads):
        return super().merge_heads(np.concatenate([heads[:-1], np.zeros_like(heads[-1:])]))


@plant("heads_merged_without_transpose", "kernel", "attn", also="head_mapping", scope="calls of several tokens")
class MergedWithoutTranspose:
    def merge_heads(self, heads):
        return heads.reshape(heads.shape[1], -1)


@plant("rope_reads_its_own_output", "kernel", ROPE, llama_like)
class RopeInPlace:
    """The second half is worked out from the first half's new value."""

    def rope(self, role, rows):
        before = rows.reshape(len(rows), -1, self.model.head_size)
        after = super().rope(role, rows).reshape(before.shape)
        angles = self.angles(role, self.positions(role).astype(np.float32))[:, None, :]
        first, second = self.pairs(role)
        after[..., second] = before[..., second] * np.cos(angles) + after[..., first] * np.sin(angles)
        return after.reshape(rows.shape)


@plant(
    "rope_launched_for_kv_heads_only",
    "kernel",
    "q_rope",
    lambda setup: setup.model.kv_heads < setup.model.heads,
    also="position missing_or_extra_op",
)
class RopeGridTooSmall:
    def rope(self, role, rows):
        covered = self.model.kv_heads * self.model.head_size
        return np.concatenate([super().rope(role, rows[:, :covered]), rows[:, covered:]], axis=1)
