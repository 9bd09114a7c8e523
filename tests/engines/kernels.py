"""The engine's arithmetic. Every array is float32; narrower types are imitated by rounding."""

import numpy as np

from engines.blocks import through_q8_0
from engines.rounding import round_to

_SPLITS = 4
_TILE = 32


class Kernels:
    def store(self, values):
        """Round as writing to memory does."""
        return round_to(values, self.rounding.working)

    def intermediate(self, values):
        """Round a value inside an operation, which only an unfused engine writes to memory."""
        return self.store(values) if self.rounding.fusion == "none" else values

    def operand(self, values):
        """Round an activation on its way into a matrix unit."""
        return round_to(values, self.rounding.tf32) if self.rounding.tf32 else values

    def matmul(self, left, right):
        """[..., rows, terms] @ [..., terms, columns], summed in float32."""
        if self.rounding.summation != "sequential":
            return left @ right
        total = np.float32(0)
        for term in range(left.shape[-1]):
            total = total + left[..., term, None] * right[..., term, None, :]
        return total

    def linear(self, role, inputs):
        """[tokens, in] to [tokens, out]."""
        if self.rounding.quantised_activations and self.checkpoint.block_type:
            inputs = through_q8_0(inputs)
        return self.add_bias(role, self.project(role, self.operand(inputs), self.parameter(role)))

    def project(self, role, inputs, weight):
        """[tokens, in] times an [out, in] weight."""
        if self.rounding.summation not in ("split_k", "tiles"):
            return self.matmul(inputs, weight.T)
        terms = inputs.shape[1]
        step = _TILE if self.rounding.summation == "tiles" else -(-terms // _SPLITS)
        total = np.float32(0)
        for first in range(0, terms, step):
            partial = inputs[:, first : first + step] @ weight[:, first : first + step].T
            total = self.store(total + (self.store(partial) if self.rounding.summation == "split_k" else partial))
        return total

    def add_bias(self, role, product):
        bias = self.parameter(role, "bias")
        return product if bias is None else self.intermediate(product) + bias

    def add(self, role, residual, branch):
        return residual + branch

    def norm(self, role, inputs):
        """RMS or layer norm over the last axis. Its statistics stay in float32: squares would overflow float16."""
        centred = self.centre(role, inputs)
        unit = centred * self.inverse_deviation(role, self.mean_square(role, centred))
        return self.add_bias(role, self.weigh(role, unit))

    def centre(self, role, inputs):
        return inputs - self.mean(inputs) if self.model.family == "gpt2" else inputs

    def mean(self, values):
        if self.rounding.summation == "sequential":
            return np.cumsum(values, axis=-1)[..., -1:] / values.shape[-1]
        return values.mean(axis=-1, keepdims=True)

    def mean_square(self, role, values):
        return self.mean(values * values)

    def inverse_deviation(self, role, mean_square):
        return 1 / np.sqrt(mean_square + self.epsilon(role))

    def epsilon(self, role):
        return self.model.epsilon

    def weigh(self, role, unit):
        return self.intermediate(unit) * self.parameter(role)

    def activate(self, values):
        return self.gelu_tanh(values) if self.model.family == "gpt2" else self.silu(values)

    def silu(self, values):
        return values * self.intermediate(1 / (1 + np.exp(-values)))

    def gelu_tanh(self, values):
        step = self.intermediate
        cubic = step(values + step(0.044715 * step(values * values * values)))
        return step(0.5 * values) * step(1 + step(np.tanh(step((2 / np.pi) ** 0.5 * cubic))))

    def gated(self, gate, up):
        return self.intermediate(self.activate(gate)) * up
