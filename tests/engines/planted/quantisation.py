"""Faults in decoding quantised blocks. They need an engine that runs from a GGUF file."""

import numpy as np

from engines.planted.fault import PROJECTIONS, blocks, plant

_QUANTISED = f"embed {PROJECTIONS} logits"


@plant(
    "nibbles_as_neighbours",
    "dequantization",
    _QUANTISED,
    blocks("Q4_0", "Q4_1", "Q5_0"),
    report="kekzl/imp/pull/567",
)
class NibblesAsNeighbours:
    def nibbles(self, packed):
        return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], 32)


@plant("high_nibble_first", "dequantization", _QUANTISED, blocks("Q4_0", "Q4_1", "Q5_0"))
class HighNibbleFirst:
    def nibbles(self, packed):
        return super().nibbles((packed << 4) | (packed >> 4))


@plant(
    "zero_point_one_too_high",
    "dequantization",
    _QUANTISED,
    blocks("Q4_0", "Q5_0"),
    report="vllm-project/vllm/pull/38966",
)
class ZeroPointTooHigh:
    def zero_point(self, type_name):
        return super().zero_point(type_name) + 1


@plant("zero_point_missing_in_layer_1", "dequantization", PROJECTIONS, blocks("Q4_0", "Q5_0"), layers=(1,))
class ZeroPointMissing:
    def zero_point(self, type_name):
        return 0 if self.layer == 1 else super().zero_point(type_name)


@plant("codes_read_unsigned", "dequantization", _QUANTISED, blocks("Q8_0"))
class CodesReadUnsigned:
    def block_codes(self, type_name, data):
        return super().block_codes(type_name, data).view(np.uint8)


@plant("nibbles_read_as_twos_complement", "dequantization", _QUANTISED, blocks("Q4_0"))
class TwosComplementNibbles:
    def nibbles(self, packed):
        return super().nibbles(packed) ^ 8


@plant("block_scale_sign_lost", "dequantization", _QUANTISED, blocks("Q4_0", "Q5_0"))
class ScaleSignLost:
    """A hand-written half-to-float conversion forgets the sign bit."""

    def block_scales(self, data):
        return np.abs(super().block_scales(data))


@plant("first_block_scale_for_whole_row", "dequantization", _QUANTISED, blocks("Q8_0", "Q4_0", "Q4_1", "Q5_0"))
class ScalePointerStuck:
    def block_scales(self, data):
        return super().block_scales(data[:, :1])


@plant("block_minimum_subtracted", "dequantization", _QUANTISED, blocks("Q4_1"))
class MinimumSubtracted:
    """As the K-quants do."""

    def block_minimums(self, data):
        return -super().block_minimums(data)


@plant("fifth_bits_in_reverse", "dequantization", _QUANTISED, blocks("Q5_0"))
class FifthBitsInReverse:
    def fifth_bits(self, packed):
        return np.unpackbits(packed, axis=-1, bitorder="big")
