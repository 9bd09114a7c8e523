"""Faults in RoPE and in the positions given to it or to a learnt table."""

from dataclasses import replace

import numpy as np

from engines.planted.fault import ROPE, gpt2, llama3_scaled, llama_like, plant


@plant("rope_neighbours", "rope_pairing", ROPE, llama_like, report="huggingface/candle/issues/3410")
class NeighbourPairs:
    def pairs(self, role):
        index = np.arange(self.rotated_width() // 2)
        return 2 * index, 2 * index + 1


@plant("export_skips_row_permutation", "rope_pairing", ROPE, llama_like, report="karpathy/llama2.c/pull/286")
class ExportSkipsPermutation:
    def configure(self):
        super().configure()
        self.conventions = replace(self.conventions, neighbour_pairs=True)

    def permutes_rows(self):
        return False


@plant(
    "rope_neighbours_in_layer_1",
    "rope_pairing",
    ROPE,
    llama_like,
    layers=(1,),
    report="ggml-org/llama.cpp/pull/22611",
)
class NeighbourPairsInOneLayer:
    """Only the tensors that take a new loading path are paired wrongly."""

    def pairs(self, role):
        return NeighbourPairs.pairs(self, role) if self.layer == 1 else super().pairs(role)


@plant("rope_neighbours_for_decoded_keys", "rope_pairing", "k_rope", llama_like, scope="decode")
class NeighbourPairsInDecodeKernel:
    def pairs(self, role):
        return NeighbourPairs.pairs(self, role) if self.decoding and role == "k_rope" else super().pairs(role)


@plant("rope_turns_backwards", "rope_pairing", ROPE, llama_like)
class RopeBackwards:
    def angles(self, role, positions):
        return -super().angles(role, positions)


@plant(
    "rope_base_default",
    "rope_frequency",
    ROPE,
    lambda setup: setup.model.rope_base not in (None, 1e4),
    report="meta-pytorch/gpt-fast/issues/179",
)
class DefaultBase:
    def configure(self):
        super().configure()
        self.model = replace(self.model, rope_base=1e4)


@plant(
    "rope_base_100_times_in_two_layers",
    "rope_frequency",
    ROPE,
    llama_like,
    layers=(0, 2),
    report="huggingface/candle/issues/2891",
)
class GlobalBaseInLocalLayers:
    def rope_base(self):
        return super().rope_base() * (100 if self.layer in (0, 2) else 1)


@plant("llama3_factors_unused", "rope_frequency", ROPE, llama3_scaled, report="ikawrakow/ik_llama.cpp/pull/2291")
class FactorsUnused:
    def frequency_divisors(self, frequencies):
        return np.float32(1)


@plant("llama3_factor_32_for_8", "rope_frequency", ROPE, llama3_scaled)
class FactorOfAnotherModel:
    def configure(self):
        super().configure()
        self.model = replace(self.model, llama3_scaling=self.model.llama3_scaling | {"factor": 32.0})


@plant("rope_linear_scaling_4", "rope_frequency", ROPE, llama_like, also="position")
class LinearScaling:
    def frequency_divisors(self, frequencies):
        return 4 * super().frequency_divisors(frequencies)


@plant("rope_exponent_halved", "rope_frequency", ROPE, llama_like)
class ExponentHalved:
    """i / d in place of 2i / d."""

    def frequencies(self):
        return np.sqrt(super().frequencies())


@plant("rope_rotates_half_of_each_head", "rope_frequency", ROPE, llama_like)
class PartialRotation:
    def rotated_width(self):
        return self.model.head_size // 2


def plant_position(name, **details):
    """Plant one fault twice: under `name` for RoPE, and under `learnt_name` for GPT-2's table."""

    def register(change):
        plant(f"learnt_{name}", "position", "embed", gpt2, **details)(change)
        return plant(name, "position", ROPE, llama_like, **details)(change)

    return register


@plant_position("position_zero_in_decode", scope="decode", report="Blaizzy/mlx-vlm/issues/1983")
class PositionZeroInDecode:
    def positions(self, role):
        return np.arange(1) if self.decoding else super().positions(role)


@plant_position("positions_restart_each_call", scope="later calls")
class PositionsRestart:
    def positions(self, role):
        return np.arange(self.count)


@plant_position("position_one_ahead_in_decode", scope="decode")
class PositionAheadInDecode:
    def positions(self, role):
        return super().positions(role) + self.decoding


@plant_position("positions_stop_at_47", scope="positions from 48")
class PositionsClamped:
    """The table was built for a shorter context."""

    def positions(self, role):
        return np.minimum(super().positions(role), 47)


@plant("learnt_positions_start_at_two", "position", "embed", gpt2)
class PositionsStartAtTwo:
    """As OPT's do."""

    def positions(self, role):
        return super().positions(role) + 2


@plant("key_positions_one_ahead", "position", "k_rope", llama_like)
class KeysRotatedAfterIncrement:
    def positions(self, role):
        return super().positions(role) + (role == "k_rope")


@plant("whole_call_at_its_first_position", "position", ROPE, llama_like, scope="calls of several tokens")
class ScalarPosition:
    def positions(self, role):
        return np.full(self.count, super().positions(role)[0])


# Decode rotates and writes one slot on, so a slot of leftovers joins the softmax.
@plant(
    "past_length_counts_new_token",
    "position",
    f"{ROPE} k_cache v_cache probs attn",
    llama_like,
    also="cache",
    scope="decode",
    report="microsoft/onnxruntime-genai/pull/2354",
)
class PastLengthTooLong:
    def past_length(self):
        return super().past_length() + self.decoding
