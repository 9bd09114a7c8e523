"""Faults that were first planted to see how far the search generalises. It has since learnt from them."""

import numpy as np

from engines.planted.fault import NORMS, ROPE, gpt2, llama3_scaled, llama_like, plant, two_pass_softmax


@plant("down_shards_joined_end_to_end", "weight_layout", "ffn_out")
class ShardsJoinedEndToEnd:
    """Two ranks each hold half of the columns, and their buffers are appended as if they held rows."""

    def arrange(self, role, flat, shape):
        matrix = super().arrange(role, flat, shape)
        return np.concatenate(np.split(matrix, 2, axis=1)).reshape(shape) if role == "ffn_out" else matrix


@plant("final_norm_weight_matched_by_suffix", "weight_source", "final_norm", llama_like)
class MatchedBySuffix:
    """The loader takes the first name that ends in "norm.weight", which is one of layer 0."""

    def read(self, layer, role, part):
        return super().read(0, "attn_norm", part) if role == "final_norm" else super().read(layer, role, part)


@plant("layer_norm_bias_added_before_weight", "bias", NORMS, gpt2, also="norm")
class BiasBeforeWeight:
    def weigh(self, role, unit):
        return super().weigh(role, super().add_bias(role, unit))

    def add_bias(self, role, product):
        return product if role.endswith("norm") else super().add_bias(role, product)


@plant("norm_statistics_of_weighted_input", "norm", NORMS, llama_like)
class StatisticsAfterWeight:
    """To save a pass, the loop that sums the squares also applies the weight, and does that first."""

    def mean_square(self, role, values):
        return super().mean_square(role, values * self.parameter(role))


@plant("rope_tables_interleaved_for_halves", "rope_pairing", ROPE, llama_like)
class TablesInterleaved:
    """The tables are widened for neighbours and used on halves, so the two channels of a pair get different angles."""

    def rope(self, role, rows):
        angles = np.repeat(self.angles(role, self.positions(role).astype(np.float32)), 2, axis=1)[:, None, :]
        heads = rows.reshape(len(rows), -1, self.model.head_size)
        first, second = self.pairs(role)
        turned = np.empty_like(heads)
        turned[..., first], turned[..., second] = -heads[..., second], heads[..., first]
        rotated = self.intermediate(heads * np.cos(angles)) + self.intermediate(turned * np.sin(angles))
        return rotated.reshape(rows.shape)


@plant("rope_frequencies_start_one_step_late", "rope_frequency", ROPE, llama_like, also="position")
class RatioAppliedBeforeUse:
    """The loop steps the angle before it uses it. Every band slows alike, as if positions were scaled."""

    def frequencies(self):
        frequencies = super().frequencies()
        return frequencies * frequencies[1]


@plant("decode_position_frozen_in_graph", "position", ROPE, llama_like, scope="decode, from its second step")
class PositionFrozenInGraph:
    """The first decode step is recorded as a graph, with its position passed by value."""

    def allocate(self, slots):
        super().allocate(slots)
        self.recorded_positions = None

    def positions(self, role):
        if not self.decoding:
            return super().positions(role)
        if self.recorded_positions is None:
            self.recorded_positions = super().positions(role)
        return self.recorded_positions


@plant("hard_swish_for_silu", "activation", "ffn_act", llama_like)
class HardSwish:
    """The nearest operator that a mobile runtime offers."""

    def silu(self, values):
        return values * np.clip(values + 3, 0, 6) / 6


@plant("layer_2_norms_before_pending_add", "wiring", "attn_norm", layers=(2,))
class PendingAddNotSeen:
    """Norms are fused with the add before them. A pipeline stage's first is not, and reads the older residual."""

    def norm(self, role, inputs):
        is_first_of_stage = (self.layer, role) == (2, "attn_norm")
        return super().norm(role, self.buffers["attn_residual"] if is_first_of_stage else inputs)


@plant("attention_accumulator_not_rescaled", "kernel", "attn", two_pass_softmax, scope="positions from 32")
class AccumulatorNotRescaled:
    """When a tile raises the running maximum, the denominator is corrected but the sum of values is not."""

    def mix(self, probabilities, values):
        starts = np.arange(0, probabilities.shape[-1], 32)
        peaks = np.maximum.accumulate(np.maximum.reduceat(probabilities, starts, axis=-1), axis=-1)
        peak_at_key = np.repeat(peaks, 32, axis=-1)[..., : probabilities.shape[-1]]
        relative = probabilities / np.maximum(peak_at_key, np.finfo(np.float32).tiny)
        return super().mix(relative * peaks[..., -1:], values)


@plant("rope_rotates_a_quarter_under_scaling", "rope_frequency", ROPE, llama3_scaled)
class QuarterRotated:
    def rotated_width(self):
        return self.model.head_size // 4


@plant("rope_exponent_by_integer_division", "rope_frequency", ROPE, llama_like)
class IntegerExponent:
    def frequencies(self):
        width = self.rotated_width()
        return 1 / np.float32(self.rope_base()) ** (np.arange(0, width, 2) // width).astype(np.float32)


@plant("rope_tables_broadcast_over_tokens", "position", ROPE, llama_like)
class TablesAlongHeads:
    """Each token goes through RoPE as if its heads were a sequence."""

    def rope(self, role, rows):
        self.heads_here = rows.shape[1] // self.model.head_size
        return super().rope(role, rows.reshape(-1, self.model.head_size)).reshape(rows.shape)

    def positions(self, role):
        return np.tile(np.arange(self.heads_here), self.count)


@plant("decode_position_seven_ahead", "position", ROPE, llama_like, scope="decode")
class PaddedPromptLength:
    def positions(self, role):
        return super().positions(role) + 7 * self.decoding


@plant("diagonal_tiles_not_masked", "mask", "probs", lambda setup: not setup.model.window, scope="prefill")
class DiagonalTilesNotMasked:
    def visible(self, query, key):
        return key // 16 <= query // 16


@plant("decode_reads_cache_of_layer_0", "cache", "scores attn", scope="decode")
class DecodeLacksLayerOffset:
    def through_cache(self, role, rows):
        own = super().through_cache(role, rows)
        return self.cache[role][0][: len(own)] if self.decoding else own


@plant("all_layers_share_a_cache", "cache", "scores attn", scope="later calls")
class NoLayerOffset:
    def cache_buffer(self, role):
        return self.cache[role][0]


@plant("cached_keys_rotated_in_every_call", "cache", "scores", llama_like, scope="later calls")
class WholeCacheRotated:
    def write_cache(self, role, rows):
        if role == "k_cache" and self.seen:
            past, call = self.cache_buffer(role)[: self.seen], (self.seen, self.count)
            self.seen, self.count = 0, len(past)
            past[:] = self.store(self.rope("k_rope", past))
            self.seen, self.count = call
        super().write_cache(role, rows)


@plant("softmax_over_queries", "kernel", "probs", two_pass_softmax)
class SoftmaxOverQueries:
    def softmax(self, masked):
        return super().softmax(masked.swapaxes(1, 2)).swapaxes(1, 2) * (masked > -5000)


@plant("scores_scaled_by_key_count", "scale", "scores")
class ScaleFromWrongAxis:
    def score_scale(self):
        return (self.seen + self.count) ** -0.5


@plant("gated_product_clamped", "missing_or_extra_op", "ffn_act", llama_like)
class ProductClamped:
    def gated(self, gate, up):
        return super().gated(gate, up).clip(-1.5, 1.5)


@plant("gate_and_up_added", "wiring", "ffn_act", llama_like, also="activation")
class GatePlusUp:
    def gated(self, gate, up):
        return self.activate(gate) + up
