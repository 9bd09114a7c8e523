"""Faults in which keys and which KV heads a query reads."""

import numpy as np

from engines.planted.fault import grouped, plant, windowed


@plant("kv_heads_tiled", "head_mapping", "scores attn", grouped, report="onnx/onnx/pull/7274")
class KvHeadsTiled:
    def kv_head_of(self, role):
        return np.arange(self.model.heads) % self.model.kv_heads


@plant("value_heads_tiled_in_decode", "head_mapping", "attn", grouped, scope="decode")
class ValueHeadsTiledInDecode:
    def kv_head_of(self, role):
        if self.decoding and role == "v_cache":
            return np.arange(self.model.heads) % self.model.kv_heads
        return super().kv_head_of(role)


@plant("all_heads_read_first_kv_head", "head_mapping", "scores attn")
class HeadOffsetForgotten:
    def kv_head_of(self, role):
        return np.zeros(self.model.heads, int)


@plant("last_head_reads_first_kv_head", "head_mapping", "scores attn", scope="the last head")
class LastTableEntryUnset:
    def kv_head_of(self, role):
        table = super().kv_head_of(role)
        table[-1] = 0
        return table


@plant("heads_merged_group_last", "head_mapping", "attn", grouped)
class HeadsMergedGroupLast:
    """The kernel writes [group, KV head], and the projection expects [KV head, group]."""

    def merge_heads(self, heads):
        order = np.arange(self.model.heads).reshape(self.model.kv_heads, -1).T.ravel()
        return super().merge_heads(heads[order])


@plant("causal_mask_missing", "mask", "probs", scope="calls of several tokens")
class MaskMissing:
    def visible(self, query, key):
        return super().visible(query, key) | (key > query)


@plant("mask_shows_next_token", "mask", "probs", scope="calls of several tokens")
class MaskShowsNext:
    def visible(self, query, key):
        return super().visible(query, key) | (key == query + 1)


@plant("mask_hides_own_key_in_decode", "mask", "probs", scope="decode")
class LoopStopsOneShort:
    def visible(self, query, key):
        visible = super().visible(query, key)
        return visible & (key < query) if self.decoding else visible


@plant("mask_anchored_top_left", "mask", "probs", scope="later calls of several tokens")
class MaskAnchoredTopLeft:
    """What `is_causal=True` does when there are more keys than queries. Decode passes no mask."""

    def query_slots(self):
        return super().query_slots() if self.decoding else np.arange(self.count)


@plant("mask_missing_for_head_1", "mask", "probs", scope="head 1")
class MaskMissingForOneHead:
    def visible(self, query, key):
        head = np.arange(self.model.heads)[:, None, None]
        return super().visible(query, key) | ((head == 1) & (key > query))


@plant("mask_multiplies_scores", "mask", "probs", scope="calls of several tokens")
class MaskMultiplies:
    def mask(self, scores, visible):
        return scores * visible


@plant(
    "window_one_too_wide",
    "mask",
    "probs",
    windowed,
    scope="positions past the window",
    report="huggingface/transformers/issues/39408",
)
class WindowInclusive:
    def window(self):
        return super().window() + 1


@plant(
    "window_ignored_in_decode",
    "mask",
    "probs",
    windowed,
    scope="decode",
    report="EricLBuehler/mistral.rs/issues/246",
)
class CacheNeverCut:
    def window(self):
        return None if self.decoding else super().window()


@plant("window_ignored", "mask", "probs", windowed, scope="positions past the window")
class WindowIgnored:
    def window(self):
        return None


@plant("window_of_16_in_two_layers", "mask", "probs", layers=(1, 3), scope="positions from 16")
class WindowFromAnotherModel:
    def window(self):
        return 16 if self.layer in (1, 3) else super().window()


_PADDING = 3


@plant("left_padding_attended", "mask", "probs attn", report="Blaizzy/mlx-vlm/pull/1946")
class LeftPaddingAttended:
    """The prompt is padded on the left. Positions and the dump allow for that; the mask does not."""

    def run(self, calls, **options):
        dump = super().run([[0] * _PADDING + list(calls[0]), *calls[1:]], **options)
        return {
            name: values[:, _PADDING:, _PADDING:] if values.ndim == 3 else values[_PADDING:]
            for name, values in dump.items()
        }

    def positions(self, role):
        return np.maximum(super().positions(role) - _PADDING, 0)
