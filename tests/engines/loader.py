"""The engine's weight loader: from a checkpoint's tensors to the buffers that kernels read."""

import math

import numpy as np

from engines.blocks import Blocks, Dequantiser
from engines.rotary import neighbour_order
from engines.rounding import round_to

LINEARS = ("q", "k", "v", "attn_out", "ffn_gate", "ffn_up", "ffn_out", "logits")


class Loader(Dequantiser):
    def parameter(self, role, part="weight"):
        """The current layer's weight or bias for `role`, or None where the model has none."""
        key = (self.layer, role, part)
        if key not in self.parameters:
            self.parameters[key] = self.load(*key) if key in self.checkpoint.tensors else None
        return self.parameters[key]

    def load(self, layer, role, part):
        values = self.read(layer, role, part)
        if role in LINEARS and part == "weight":
            values = self.arrange(role, values.ravel(), self.matrix_shape(role))
        if role in ("q", "k", "q_norm", "k_norm") and self.permutes_rows():
            values = values[neighbour_order(len(values), self.model.head_size)]
        last_of_query = "q_norm" if self.model.family == "qwen3" else "q"
        if role == last_of_query and self.conventions.scale_folded_into == "weights":
            values = self.store(values * self.score_scale())
        if role == "logits" and self.conventions.padded_vocabulary:
            values = np.pad(values, ((0, 64 - len(values) % 64), (0, 0)))
        return values

    def permutes_rows(self):
        return self.conventions.neighbour_pairs and self.model.rope_base is not None

    def read(self, layer, role, part):
        """One tensor of the file in the working type. Other engines share it, so it is read-only."""
        stored = self.checkpoint.tensors[layer, role, part]
        is_operand = role in LINEARS and part == "weight"
        type_name = self.rounding.tf32 if self.rounding.tf32 and is_operand else self.rounding.working
        if any(fault.kind == "dequantization" for fault in self.faults):
            return self.decode(stored, type_name)
        key = (id(stored), type_name)  # by identity, so that a tied head is decoded once
        if key not in self.checkpoint.decoded:
            self.checkpoint.decoded[key] = self.decode(stored, type_name)
        return self.checkpoint.decoded[key]

    def decode(self, stored, type_name):
        values = self.dequantise(stored) if isinstance(stored, Blocks) else stored
        rounded = round_to(values, type_name)
        if rounded is not values and np.array_equal(rounded, values):  # saves a copy of a 16-bit checkpoint
            rounded = values
        rounded.flags.writeable = False
        return rounded

    def matrix_shape(self, role):
        """(out, in), worked out from the settings as an engine with flat buffers must."""
        model = self.model
        queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
        return {
            "q": (queries, model.width),
            "k": (keys, model.width),
            "v": (keys, model.width),
            "attn_out": (model.width, queries),
            "ffn_gate": (model.feed_forward, model.width),
            "ffn_up": (model.feed_forward, model.width),
            "ffn_out": (model.width, model.feed_forward),
            "logits": (model.vocabulary, model.width),
        }[role]

    def arrange(self, role, flat, shape):
        """The [out, in] matrix in a flat buffer."""
        return flat[: math.prod(shape)].reshape(shape)
