"""Faults in the KV cache.

A dumped cache row is what its own call read. A row that is spoilt later therefore shows at `scores` or `attn`.
"""

import numpy as np

from engines.planted.fault import llama_like, plant, windowed


@plant("cache_not_written_in_decode", "cache", "k_cache v_cache", scope="decode")
class NotWrittenInDecode:
    def write_cache(self, role, rows):
        if not self.decoding:
            super().write_cache(role, rows)


@plant("last_value_row_not_written_in_layer_2", "cache", "v_cache", layers=(2,), scope="last row of long calls")
class LastRowNotWritten:
    def write_cache(self, role, rows):
        if (self.layer, role) == (2, "v_cache") and self.count > 1:
            self.cache_buffer(role)[self.write_slots(role)[:-1]] = rows[:-1]
        else:
            super().write_cache(role, rows)


@plant("cache_written_from_slot_zero", "cache", "k_cache v_cache scores attn", scope="later calls")
class WriteOffsetForgotten:
    def write_slots(self, role):
        return np.arange(self.count)


@plant("decode_overwrites_previous_slot", "cache", "k_cache v_cache scores attn", scope="decode")
class DecodeOverwritesPrevious:
    def write_slots(self, role):
        return super().write_slots(role) - self.decoding


@plant(
    "cache_wraps_at_48",
    "cache",
    "k_cache v_cache scores attn",
    lambda setup: not windowed(setup),
    scope="positions from 48",
)
class RingTooSmall:
    def write_slots(self, role):
        return super().write_slots(role) % 48


@plant("cache_cleared_each_call", "cache", "scores attn", scope="later calls")
class ClearedEachCall:
    def write_cache(self, role, rows):
        self.cache_buffer(role)[:] = 0
        super().write_cache(role, rows)


@plant("layers_2_and_3_share_a_cache", "cache", "scores attn", layers=(2,), scope="later calls")
class LayersShareCache:
    """Layer 3 writes last, so it is layer 2 that finds another layer's past."""

    def cache_buffer(self, role):
        return self.cache[role][2] if self.layer == 3 else super().cache_buffer(role)


@plant("value_cache_read_one_row_early", "cache", "v_cache")
class ValuesReadEarly:
    def read_cache(self, role):
        cached = super().read_cache(role)
        return self.cache_buffer(role)[np.arange(len(cached)) - 1] if role == "v_cache" else cached


@plant("keys_cached_before_rope", "cache", "k_cache", llama_like, also="wiring")
class KeysCachedBeforeRope:
    def through_cache(self, role, rows):
        if role == "k_cache":
            rows = self.buffers["k_norm" if self.model.family == "qwen3" else "k"]
        return super().through_cache(role, rows)


@plant("cache_written_head_major", "cache", "k_cache v_cache", also="kernel", scope="calls of several tokens")
class WrittenHeadMajor:
    def write_cache(self, role, rows):
        super().write_cache(role, self.split_heads(rows).reshape(rows.shape))
