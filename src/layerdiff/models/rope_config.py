"""RoPE as a config describes it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from layerdiff.graph.rope import Pairing, Rope
from layerdiff.models.builder import Builder
from layerdiff.models.config import Config
from layerdiff.numerics.formats import Array

_ORIGINAL_LENGTH = "original_max_position_embeddings"


def rope_settings(config: Config) -> dict[str, Any]:
    """transformers 5 calls them rope_parameters and keeps the base inside; older files have rope_scaling."""
    newer, older = config.get("rope_parameters"), config.get("rope_scaling")
    if not isinstance(older or newer or {}, dict):
        raise config.refusal("rope_scaling" if older else "rope_parameters")
    return dict(older or newer or {})


def read_rope(
    builder: Builder,
    head_size: int,
    pairing: Pairing = "halves",
    *,
    settings: Mapping[str, Any] | None = None,
    may_be_partial: bool = False,
) -> Rope:
    """`settings` take the place of the config's own. With `may_be_partial`, only a part of each head need turn."""
    config = builder.config
    scaling = Config(rope_settings(config) if settings is None else settings, f"{config.origin} (RoPE)")
    share = scaling.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    rotated = int(head_size * share + 1e-6)
    if rotated % 2 or not 0 < rotated <= head_size or (share != 1 and not may_be_partial):
        raise (scaling if "partial_rotary_factor" in scaling.values else config).refusal("partial_rotary_factor")
    rope = Rope(head_size, scaling.number("rope_theta", config.number("rope_theta", 10_000)), pairing, rotated)
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind in ("llama3", "yarn", "longrope"):
        inner = scaling.size(_ORIGINAL_LENGTH, config.get("max_position_embeddings") or 1)
        scaling.values[_ORIGINAL_LENGTH] = config.size(_ORIGINAL_LENGTH, inner)  # Phi-3 keeps it outside
    if kind == "linear":
        rope = replace(rope, divisors=(scaling.positive("factor"),))
    elif kind in ("llama3", "yarn"):
        rule = partial(_llama3_divisors if kind == "llama3" else _yarn_divisors, scaling)
        magnitude = _yarn_magnitude(scaling) if kind == "yarn" else 1.0
        rope = replace(rope, divisors=rule(rope.frequencies), scaling=rule, magnitude=magnitude)
    elif kind == "longrope":
        rope = _long_rope(rope, scaling, builder)
    elif kind != "default":
        raise scaling.refusal("rope_type" if "rope_type" in scaling.values else "type")
    scaling.refuse_unread()
    if builder.has("rope_freqs.weight"):
        divisors = builder.weight("rope_freqs.weight", rotated // 2).read(builder.store)
        rope = replace(rope, divisors=tuple((divisors * np.array(rope.divisors)).tolist()))
    return rope


def _blend(kept: Array, factor: float) -> tuple[float, ...]:
    """Divisors for pairs that keep the share `kept` of their frequency, and have the rest divided by `factor`."""
    return tuple((1 / (kept + (1 - kept) / factor)).tolist())


def _llama3_divisors(scaling: Config, frequencies: Array) -> tuple[float, ...]:
    """Slow pairs are divided by the factor, fast ones are left alone, and those between are blended."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    turns = scaling.number(_ORIGINAL_LENGTH) * frequencies / (2 * math.pi)
    return _blend(np.clip((turns - low) / max(high - low, 1e-9), 0, 1), scaling.positive("factor"))


def _yarn_divisors(scaling: Config, frequencies: Array) -> tuple[float, ...]:
    """As in Llama 3, but the blend is linear in the pair's index."""
    step = max(-math.log(frequencies[-1]) / max(len(frequencies) - 1, 1), 1e-9)
    first, last = (
        math.log(scaling.number(_ORIGINAL_LENGTH) / (2 * math.pi * (scaling.number(key, 0) or turns))) / step
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    slowed = (np.arange(len(frequencies)) - first) / (last - first or 1e-3)
    return _blend(1 - slowed.clip(0, 1), scaling.positive("factor"))


def _yarn_magnitude(scaling: Config) -> float:
    scaling.get("finetuned")
    scaling.require("extrapolation_factor", 1)
    growth = 0.1 * math.log(max(scaling.positive("factor"), 1))
    own, common = scaling.number("mscale", 0), scaling.number("mscale_all_dim", 0)
    usual = (1 + own * growth) / (1 + common * growth) if own and common else 1 + growth
    return scaling.number("attention_factor", usual)


def _long_rope(rope: Rope, scaling: Config, builder: Builder) -> Rope:
    def divisors(which: str) -> tuple[float, ...]:
        if builder.from_gguf:
            return tuple(builder.weight(f"rope_factors_{which}.weight", rope.rotated // 2).read(builder.store).tolist())
        values = scaling.get(f"{which}_factor")
        fits = isinstance(values, list) and len(values) == rope.rotated // 2
        if not fits or not all(isinstance(each, int | float) and each > 0 for each in values):
            raise scaling.refusal(f"{which}_factor")
        return tuple(map(float, values))

    length = scaling.size(_ORIGINAL_LENGTH)
    factor = scaling.number("factor", builder.config.size("max_position_embeddings", length) / length)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(length, 2)))
    return replace(
        rope,
        divisors=divisors("short"),
        long_divisors=divisors("long"),
        short_length=length,
        magnitude=scaling.number("attention_factor", magnitude),
    )
