"""The five faults that llama-orch's CUDA worker had at once when it ran Qwen2."""

from dataclasses import replace

import numpy as np

from engines.planted.fault import FAULTS, PROJECTIONS, ROPE, llama_like, plant, qwen2
from engines.planted.positions import NeighbourPairs


@plant("orch_zero_biases", "bias", "q k v", qwen2)
class ZeroBiases:
    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return np.zeros_like(values) if part == "bias" else values


plant("orch_rope_neighbours", "rope_pairing", ROPE, llama_like)(NeighbourPairs)


@plant("orch_weights_read_in_out", "weight_layout", f"{PROJECTIONS} logits", llama_like)
class WeightsReadInOut:
    """Square weights act transposed, and the others reshaped."""

    def arrange(self, role, flat, shape):
        return super().arrange(role, flat, shape[::-1]).T


@plant("orch_down_weight_unset", "weight_source", "ffn_out", llama_like)
class DownWeightUnset:
    def read(self, layer, role, part):
        values = super().read(layer, role, part)
        return np.zeros_like(values) if role == "ffn_out" else values


@plant("orch_feed_forward_width", "weight_layout", "ffn_out", llama_like)
class FeedForwardWidth:
    """Gate, up and activation are only as wide as the model, so they look cut; down is read with the wrong stride."""

    def configure(self):
        super().configure()
        self.model = replace(self.model, feed_forward=self.model.width)


ORCH_FAULTS = [fault for name, fault in FAULTS.items() if name.startswith("orch_")]
ORCH_FAULTS_WITH_DOWN_WEIGHT = [fault for fault in ORCH_FAULTS if fault.name != "orch_down_weight_unset"]
