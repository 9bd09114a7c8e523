"""GGUF's 32-value block formats, decoded without the gguf package so that faults can be planted in each step."""

from dataclasses import dataclass

import numpy as np

from engines.rounding import round_to

BLOCK_BYTES = {"Q8_0": 34, "Q4_0": 18, "Q4_1": 20, "Q5_0": 22}


@dataclass(frozen=True)
class Blocks:
    """A quantised matrix. Indexing picks rows, as it does of an array."""

    type_name: str
    data: np.ndarray  # bytes [rows, blocks, bytes per block]

    def __len__(self):
        return len(self.data)

    def __getitem__(self, rows):
        return Blocks(self.type_name, self.data[rows])


class Dequantiser:
    def dequantise(self, blocks):
        """The [rows, 32 * blocks] float32 matrix."""
        data = blocks.data
        codes = self.block_codes(blocks.type_name, data).astype(np.float32)
        values = self.block_scales(data) * (codes - self.zero_point(blocks.type_name))
        if blocks.type_name == "Q4_1":
            values += self.block_minimums(data)
        return values.reshape(len(data), -1)

    def block_scales(self, data):
        """[rows, blocks, 1]"""
        return data[..., 0:2].copy().view(np.float16).astype(np.float32)

    def block_minimums(self, data):
        """[rows, blocks, 1]"""
        return data[..., 2:4].copy().view(np.float16).astype(np.float32)

    def zero_point(self, type_name):
        return {"Q4_0": 8, "Q5_0": 16}.get(type_name, 0)

    def block_codes(self, type_name, data):
        """[rows, blocks, 32] integers."""
        if type_name == "Q8_0":
            return data[..., 2:].view(np.int8)
        codes = self.nibbles(data[..., -16:])
        return codes | (self.fifth_bits(data[..., 2:6]) << 4) if type_name == "Q5_0" else codes

    def nibbles(self, packed):
        """[..., 16] bytes to [..., 32] codes: byte j holds elements j and j + 16."""
        return np.concatenate([packed & 15, packed >> 4], axis=-1)

    def fifth_bits(self, packed):
        """[..., 4] bytes to [..., 32] bits."""
        return np.unpackbits(packed, axis=-1, bitorder="little")


def through_q8_0(values):
    """[tokens, width] activations after a round trip through Q8_0."""
    blocks = values.reshape(len(values), -1, 32)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    codes = np.rint(blocks / np.where(scales == 0, 1, scales))
    return (codes * round_to(scales, "float16")).reshape(values.shape)
