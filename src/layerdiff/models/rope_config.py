"""RoPE as a config describes it."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.graph.rope import Pairing, Rope
from layerdiff.models.builder import Builder
from layerdiff.models.config import Config
from layerdiff.numerics.formats import Array


def read_rope(builder: Builder, head_size: int, pairing: Pairing) -> Rope:
    config = builder.config
    # transformers 5 calls it rope_parameters and keeps the base inside; older files have rope_scaling.
    newer, older = config.get("rope_parameters"), config.get("rope_scaling")
    if not isinstance(older or newer or {}, dict):
        raise config.refusal("rope_scaling" if older else "rope_parameters")
    scaling = Config(older or newer or {}, f"{config.origin} (RoPE)")
    for each in (config, scaling):
        each.require("partial_rotary_factor", 1.0)
    base = scaling.number("rope_theta", config.number("rope_theta", 10_000))
    rope = Rope(head_size, base, pairing, head_size)
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "linear":
        rope = replace(rope, divisors=(scaling.number("factor"),))
    elif kind == "llama3":
        rope = replace(
            rope, divisors=_llama3_divisors(scaling, rope.frequencies), scaling=partial(_llama3_divisors, scaling)
        )
    elif kind != "default":
        raise scaling.refusal("rope_type" if "rope_type" in scaling.values else "type")
    scaling.refuse_unread()
    if builder.has("rope_freqs.weight"):
        divisors = builder.weight("rope_freqs.weight", head_size // 2).read(builder.store)
        rope = replace(rope, divisors=tuple((divisors * rope.divisors[0]).tolist()))
    return rope


def _llama3_divisors(scaling: Config, frequencies: Array) -> tuple[float, ...]:
    """Slow pairs are divided by the factor, fast ones are left alone, and those between are blended."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    turns = scaling.number("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return tuple((1 / (kept + (1 - kept) / scaling.number("factor"))).tolist())
