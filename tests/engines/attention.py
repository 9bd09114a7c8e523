"""The engine's attention: RoPE, the KV cache, the mask and the softmax."""

import numpy as np

from engines.rotary import llama3_divisors
from engines.rounding import round_to

_KEY_TILE = 16


class Attention:
    def attention(self, inputs):
        """[tokens, width] to [tokens, heads * head size]."""
        queries, keys, values = (self.keep(role, self.linear(role, inputs)) for role in "qkv")
        if self.model.family == "qwen3":
            queries = self.keep("q_norm", self.norm_heads("q_norm", queries))
            keys = self.keep("k_norm", self.norm_heads("k_norm", keys))
        folds_scale = self.conventions.scale_folded_into == "q_rope"
        if self.model.rope_base:
            queries = self.rope("q_rope", queries)
            queries = self.keep("q_rope", self.intermediate(queries) * self.score_scale() if folds_scale else queries)
            keys = self.keep("k_rope", self.rope("k_rope", keys))
        else:  # with no RoPE kernel after them, the projections are written to memory
            queries = self.store(queries * self.score_scale() if folds_scale else queries)
            keys = self.store(keys)
        keys, values = self.through_cache("k_cache", keys), self.through_cache("v_cache", values)
        mixed = self.attend(
            self.split_heads(queries),
            self.split_heads(keys)[self.kv_head_of("k_cache")],
            self.split_heads(values)[self.kv_head_of("v_cache")],
        )
        return self.keep("attn", self.merge_heads(mixed))

    def split_heads(self, rows):
        """[tokens, heads * head size] to [heads, tokens, head size]."""
        return rows.reshape(len(rows), -1, self.model.head_size).swapaxes(0, 1)

    def merge_heads(self, heads):
        """[heads, tokens, head size] to [tokens, heads * head size]."""
        return heads.swapaxes(0, 1).reshape(heads.shape[1], -1)

    def kv_head_of(self, role):
        """[heads] the KV head that each query head reads."""
        return np.arange(self.model.heads) // (self.model.heads // self.model.kv_heads)

    def norm_heads(self, role, rows):
        return self.norm(role, rows.reshape(len(rows), -1, self.model.head_size)).reshape(rows.shape)

    def rope(self, role, rows):
        """Rotate [tokens, heads * head size]."""
        angles = self.angles(role, self.positions(role).astype(np.float32))[:, None, :]
        cos, sin = np.cos(angles), np.sin(angles)
        if self.rounding.narrow_tables:
            cos, sin = self.store(cos), self.store(sin)
        heads = rows.reshape(len(rows), -1, self.model.head_size).copy()
        first, second = self.pairs(role)
        real, imaginary = heads[..., first], heads[..., second]
        heads[..., first] = self.intermediate(real * cos) - self.intermediate(imaginary * sin)
        heads[..., second] = self.intermediate(imaginary * cos) + self.intermediate(real * sin)
        return heads.reshape(rows.shape)

    def rotated_width(self):
        return self.model.head_size

    def pairs(self, role):
        """Two [pairs] arrays: the channels of a head that turn together."""
        index = np.arange(self.rotated_width() // 2)
        return (2 * index, 2 * index + 1) if self.conventions.neighbour_pairs else (index, index + len(index))

    def rope_base(self):
        return self.model.rope_base

    def frequencies(self):
        """[pairs] radians per position, before any scaling."""
        width = self.rotated_width()
        return 1 / np.float32(self.rope_base()) ** (np.arange(0, width, 2, dtype=np.float32) / width)

    def frequency_divisors(self, frequencies):
        scaling = self.model.llama3_scaling
        return llama3_divisors(frequencies, scaling) if scaling else np.float32(1)

    def angles(self, role, positions):
        """[tokens] positions to [tokens, pairs] angles."""
        frequencies = self.frequencies()
        divisors = self.frequency_divisors(frequencies)
        if not self.rounding.repeated_frequencies:
            return positions[:, None] * (frequencies / divisors)
        factors = np.full((len(positions), len(frequencies)), frequencies[1])
        factors[:, 0] = positions
        return np.cumprod(factors, axis=1) / divisors

    def through_cache(self, role, rows):
        """Store this call's rows, and return the [keys, kv heads * head size] that attention reads."""
        self.write_cache(role, round_to(self.store(rows), self.rounding.cache or "float32"))
        cached = self.read_cache(role)
        self.record(role, cached[self.seen : self.seen + self.count])
        return cached

    def cache_buffer(self, role):
        """[slots, kv heads * head size]"""
        return self.cache[role][self.layer]

    def write_cache(self, role, rows):
        self.cache_buffer(role)[self.write_slots(role)] = rows

    def write_slots(self, role):
        return self.past_length() + np.arange(self.count)

    def read_cache(self, role):
        return self.cache_buffer(role)[: self.past_length() + self.count]

    def attend(self, queries, keys, values):
        """[heads, queries, head size] from those queries and [heads, keys, head size] keys and values."""
        scores = self.scores(queries, keys)
        visible = self.visible(self.query_slots()[:, None], np.arange(keys.shape[1])[None, :])
        if self.conventions.dump_masked_scores:
            masked = self.keep("scores", self.mask(scores, visible))
        else:
            masked = self.mask(self.keep("scores", scores), visible)
        probabilities = self.keep("probs", self.softmax(masked))
        # The online kernel never holds the probabilities: those above are worked out for the dump alone.
        return self.mix_online(masked, values) if self.rounding.online_softmax else self.mix(probabilities, values)

    def score_scale(self):
        return self.model.head_size**-0.5

    def dot_products(self, queries, keys):
        """[heads, queries, keys]"""
        return self.matmul(self.operand(queries), self.operand(keys).swapaxes(1, 2))

    def scores(self, queries, keys):
        products = self.intermediate(self.dot_products(queries, keys))
        return products if self.conventions.scale_folded_into else products * self.score_scale()

    def query_slots(self):
        return self.past_length() + np.arange(self.count)

    def window(self):
        return self.model.window

    def visible(self, query, key):
        """Booleans that broadcast to [heads, queries, keys], from [queries, 1] and [1, keys] slot numbers."""
        window = self.window()
        return (key <= query) & (key > query - window) if window else key <= query

    def mask(self, scores, visible):
        return np.where(visible, scores, np.float32(self.conventions.mask_value))

    def softmax(self, masked):
        weights = self.intermediate(np.exp(self.intermediate(masked - masked.max(axis=-1, keepdims=True))))
        return weights / self.intermediate(weights.sum(axis=-1, keepdims=True))

    def mix(self, probabilities, values):
        return self.matmul(self.operand(probabilities), self.operand(values))

    def mix_online(self, masked, values):
        """Softmax and mix in one pass over tiles of keys, rescaling whenever the running maximum rises."""
        # A finite start keeps a wholly masked first tile from giving inf - inf.
        peak = np.full((*masked.shape[:2], 1), -1e30, np.float32)
        total = mixed = np.float32(0)
        for first in range(0, masked.shape[-1], _KEY_TILE):
            tile = masked[..., first : first + _KEY_TILE]
            previous, peak = peak, np.maximum(peak, tile.max(axis=-1, keepdims=True))
            weights, correction = np.exp(tile - peak), np.exp(previous - peak)
            total = total * correction + weights.sum(axis=-1, keepdims=True)
            mixed = mixed * correction + self.store(weights) @ values[:, first : first + _KEY_TILE]
        return mixed / total
