"""Loader faults: weights and biases laid out wrongly, or taken from the wrong place."""

import numpy as np

from engines.planted.fault import PROJECTIONS, biased, family, gpt2, llama_like, plant, qwen3
from engines.rotary import neighbour_order


def square_attention(setup):
    return setup.model.heads * setup.model.head_size == setup.model.width


@plant("output_weight_transposed", "weight_layout", "attn_out", square_attention)
class OutputWeightTransposed:
    def arrange(self, role, flat, shape):
        matrix = super().arrange(role, flat, shape)
        return matrix.T if role == "attn_out" else matrix


@plant("up_weight_column_major_in_layer_2", "weight_layout", "ffn_up", layers=(2,))
class UpWeightColumnMajor:
    def arrange(self, role, flat, shape):
        matrix = super().arrange(role, flat, shape)
        return matrix.ravel().reshape(shape, order="F") if role == "ffn_up" and self.layer == 2 else matrix


@plant("conv1d_read_as_linear", "weight_layout", "attn_out ffn_up ffn_out", gpt2)
class Conv1dReadAsLinear:
    """Only the fused QKV weight, which has a loading step of its own, is transposed."""

    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return values.T if role in ("attn_out", "ffn_up", "ffn_out") else values


# Two faults in one operation: the second of its kinds is `bias`.
@plant("query_read_in_out_and_bias_zeroed", "weight_layout", "q", biased)
class QueryReadInOutAndBiasZeroed:
    def arrange(self, role, flat, shape):
        return super().arrange(role, flat, shape[::-1]).T if role == "q" else super().arrange(role, flat, shape)

    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return np.zeros_like(values) if (role, part) == ("q", "bias") else values


class FusedProjection:
    """For faults that cut Q, K and V out of one matrix in the wrong way. `rows_of` picks a projection's rows."""

    def read(self, layer, role, part):
        read = super().read
        if role not in ("q", "k", "v"):
            return read(layer, role, part)
        pieces = [read(layer, name, part) for name in "qkv"]
        return self.rows_of("qkv".index(role), np.concatenate(pieces), [len(piece) for piece in pieces])


@plant(
    "fused_qkv_split_by_rank",
    "weight_layout",
    "q k v",
    report="sgl-project/sglang/issues/24321",
)
class FusedSplitByRank(FusedProjection):
    def rows_of(self, index, fused, sizes):
        edges = np.cumsum(sizes)[:2] // 2
        return np.concatenate([np.split(shard, edges)[index] for shard in np.split(fused, 2)])


@plant("fused_qkv_split_by_head", "weight_layout", "q k v", gpt2)
class FusedSplitByHead(FusedProjection):
    """GPT-NeoX's layout."""

    def rows_of(self, index, fused, sizes):
        rows = np.arange(len(fused)).reshape(self.model.heads, 3, -1)
        return fused[rows[:, index].ravel()]


@plant("value_rows_permuted_like_keys", "weight_layout", "v", llama_like)
class ValueRowsPermuted:
    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return values[neighbour_order(len(values), self.model.head_size)] if role == "v" else values


@plant("query_rows_permuted_alone", "weight_layout", "q", llama_like)
class QueryRowsPermutedAlone:
    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return values[neighbour_order(len(values), self.model.head_size)] if role == "q" else values


@plant("gate_and_up_interleaved", "weight_layout", "ffn_gate ffn_up", llama_like)
class GateAndUpInterleaved:
    def read(self, layer, role, part):
        if role not in ("ffn_gate", "ffn_up"):
            return super().read(layer, role, part)
        fused = np.concatenate([super().read(layer, "ffn_gate", part), super().read(layer, "ffn_up", part)])
        return fused[0::2] if role == "ffn_gate" else fused[1::2]


@plant("down_weight_stride_padded", "weight_layout", "ffn_out", also="kernel")
class DownStridePadded:
    """The kernel expects eight values of padding after each row, and the loader packs them tightly."""

    def arrange(self, role, flat, shape):
        if role != "ffn_out":
            return super().arrange(role, flat, shape)
        rows, columns = shape
        return super().arrange(role, np.pad(flat, (0, 8 * rows)), (rows, columns + 8))[:, :columns]


@plant(
    "head_tied_to_embedding",
    "weight_source",
    "logits",
    lambda setup: not setup.model.tied,
    report="pegainfer-project/pegainfer/pull/544",
)
class HeadTied:
    def read(self, layer, role, part):
        return super().read(layer, "embed" if role == "logits" else role, part)


@plant("tied_head_left_zero", "weight_source", "logits", lambda setup: setup.model.tied)
class TiedHeadLeftZero:
    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return np.zeros_like(values) if role == "logits" else values


def swapped(first, second):
    """A mixin that loads the weights of two roles into each other's place."""

    class Swapped:
        def read(self, layer, role, part):
            other = {first: second, second: first}.get(role, role)
            return super().read(layer, other if part == "weight" else role, part)

    return Swapped


plant("gate_and_up_swapped", "weight_source", "ffn_gate ffn_up", llama_like)(swapped("ffn_gate", "ffn_up"))
plant("key_and_value_weights_swapped", "weight_source", "k v")(swapped("k", "v"))
plant("head_norm_weights_swapped", "weight_source", "q_norm k_norm", qwen3)(swapped("q_norm", "k_norm"))


@plant("ffn_norm_uses_attention_weight", "weight_source", "ffn_norm")
class NormWeightReused:
    def read(self, layer, role, part):
        return super().read(layer, "attn_norm" if (role, part) == ("ffn_norm", "weight") else role, part)


@plant("layer_2_has_output_weight_of_layer_1", "weight_source", "attn_out", layers=(2,))
class OutputWeightOfEarlierLayer:
    def read(self, layer, role, part):
        return super().read(1 if (layer, role, part) == (2, "attn_out", "weight") else layer, role, part)


@plant("layer_3_has_matrices_of_layer_0", "weight_source", PROJECTIONS, layers=(3,))
class StagingBufferWraps:
    def read(self, layer, role, part):
        is_matrix = part == "weight" and role in PROJECTIONS.split()
        return super().read(0 if layer == 3 and is_matrix else layer, role, part)


@plant("qkv_bias_not_loaded", "bias", "q k v", biased, report="sbryngelson/ANEForge/pull/253")
class BiasNotLoaded:
    def load(self, layer, role, part):
        return None if part == "bias" and role in ("q", "k", "v") else super().load(layer, role, part)


@plant("output_bias_added_by_both_ranks", "bias", "attn_out ffn_out", gpt2)
class BiasAddedByBothRanks:
    def add_bias(self, role, product):
        product = super().add_bias(role, product)
        return super().add_bias(role, product) if role in ("attn_out", "ffn_out") else product


@plant("value_gets_key_bias", "bias", "v", biased, also="weight_source")
class ValueGetsKeyBias:
    def add_bias(self, role, product):
        return super().add_bias("k" if role == "v" else role, product)


@plant("bias_missing_in_decode", "bias", "q k v", family("qwen2"), scope="decode")
class BiasMissingInDecode:
    """The matrix-vector kernel has no epilogue."""

    def add_bias(self, role, product):
        return product if self.decoding else super().add_bias(role, product)


@plant("value_bias_missing_in_layer_1", "bias", "v", biased, layers=(1,))
class ValueBiasMissingInOneLayer:
    def load(self, layer, role, part):
        return None if (layer, role, part) == (1, "v", "bias") else super().load(layer, role, part)


@plant("layer_norm_bias_missing", "bias", "attn_norm ffn_norm final_norm", gpt2, also="norm")
class LayerNormBiasMissing:
    def add_bias(self, role, product):
        return product if role.endswith("norm") else super().add_bias(role, product)
