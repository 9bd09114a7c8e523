"""Causal, grouped attention on a KV cache `[positions, KV heads * head size]`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerdiff.engine.cuda.functions import capped, load_vector
from layerdiff.engine.cuda.heads import Side, head_factors, prepared
from layerdiff.engine.cuda.launching import await_inputs, let_next_start, overlapped

_UNSEEN = tl.constexpr(-1e38)  # finite, so that a block without visible keys makes no NaN
_MERGED_CHANNELS = 16
_APPENDED_ROWS = 16
_SPAN_BYTES = 1 << 15  # of the keys that one program holds in registers


class Layout(NamedTuple):
    """The numbers are constants of the kernels."""

    queries: Side
    keys: Side
    key_cache: Tensor
    value_cache: Tensor
    size: Any
    padded: Any
    """The head size, up to a power of two."""
    scale: Any
    cap: Any
    window: Any


@triton.jit
def _attend_row(
    layout: Layout,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    start: tl.tensor,
    target: tl.tensor,
    totals: tl.tensor,
    span: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One head of one token, on `span` earlier keys. The first span also has the token's own, and caches it.

    With several spans, `totals` gets the logarithm of each one's sum of weights.
    """
    let_next_start(overlap)
    size: tl.constexpr = layout.size
    group: tl.constexpr = layout.queries.count // layout.keys.count
    width: tl.constexpr = layout.keys.count * size
    head, part, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, layout.padded)
    shared, position = head // group * size, tl.load(start)
    earlier = tl.maximum(position - layout.window + 1, 0) + part * span + tl.arange(0, span)
    places = earlier[:, None] * width + shared + channels[None, :]
    cached = (earlier < position)[:, None] & (channels < size)[None, :]
    keys = tl.load(layout.key_cache + places, mask=cached, other=0)
    values = tl.load(layout.value_cache + places, mask=cached, other=0)
    query_factors = head_factors(layout.queries, position, position + 1, channels, size)
    key_factors = head_factors(layout.keys, position, position + 1, channels, size)
    await_inputs(overlap)
    value = load_vector(v + shared, channels, size).to(values.dtype)
    query = prepared(layout.queries, query_factors, q + head * size, channels, size) * layout.scale
    key = prepared(layout.keys, key_factors, k + shared, channels, size).to(keys.dtype)
    writes = channels < tl.where(part + head % group == 0, size, 0)
    tl.store(layout.key_cache + position * width + shared + channels, key, mask=writes)
    tl.store(layout.value_cache + position * width + shared + channels, value, mask=writes)

    own = tl.where(part == 0, capped(tl.sum(query * key.to(tl.float32)), layout.cap), -float("inf"))
    scores = capped(tl.sum(keys.to(tl.float32) * query[None, :], axis=1), layout.cap)
    scores = tl.where(earlier < position, scores, -float("inf"))
    largest = tl.maximum(tl.maximum(tl.max(scores), own), _UNSEEN)
    weights, own = tl.exp(scores - largest), tl.exp(own - largest)
    total = tl.maximum(tl.sum(weights) + own, 1.0)
    mixed = tl.sum(weights[:, None] * values.to(tl.float32), axis=0) + own * value.to(tl.float32)
    slot = head * tl.num_programs(1) + part
    tl.store(target + slot * size + channels, mixed / total, mask=channels < size)
    if totals is not None:
        tl.store(totals + slot, largest + tl.log(total))


@triton.jit
def _merge(
    parts: tl.tensor,
    totals: tl.tensor,
    target: tl.tensor,
    size: tl.constexpr,
    count: tl.constexpr,
    taken: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    let_next_start(overlap)
    head, channels = tl.program_id(0), tl.program_id(1) * taken + tl.arange(0, taken)
    slots = (head * count + tl.arange(0, count))[:, None]
    await_inputs(overlap)
    values = tl.load(parts + slots * size + channels[None, :], mask=(channels < size)[None, :], other=0)
    logarithms = tl.load(totals + slots)
    weights = tl.exp(logarithms - tl.max(logarithms))
    tl.store(target + head * size + channels, tl.sum(values * weights, axis=0) / tl.sum(weights), mask=channels < size)


@triton.jit(do_not_specialize=["count"])
def _append(
    layout: Layout,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    tokens: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Prepare one head of some tokens: a query head into `queries`, or a KV head into the cache."""
    await_inputs(overlap)
    let_next_start(overlap)
    size: tl.constexpr = layout.size
    # Rows past the end repeat the last one.
    rows = tl.minimum(tl.program_id(0) * tokens + tl.arange(0, tokens), count - 1)[:, None]
    head, channels, first = tl.program_id(1), tl.arange(0, layout.padded)[None, :], tl.load(start)
    if head < layout.queries.count:
        heads = (rows * layout.queries.count + head) * size
        query_factors = head_factors(layout.queries, first + rows, first + count, channels, size)
        turned = prepared(layout.queries, query_factors, q + heads, channels, size)
        tl.store(queries + heads + channels, turned, mask=channels < size)
    else:
        heads = (rows * layout.keys.count + head - layout.queries.count) * size
        places = first * (layout.keys.count * size) + heads + channels
        key_factors = head_factors(layout.keys, first + rows, first + count, channels, size)
        turned = prepared(layout.keys, key_factors, k + heads, channels, size)
        tl.store(layout.key_cache + places, turned, mask=channels < size)
        tl.store(layout.value_cache + places, tl.load(v + heads + channels, mask=channels < size), mask=channels < size)


@triton.jit(do_not_specialize=["count"])
def _attend_rows(
    layout: Layout,
    queries: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    tokens: tl.constexpr,
    span: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One head of some tokens, with a running softmax over `span` keys at a time."""
    await_inputs(overlap)
    let_next_start(overlap)
    size: tl.constexpr = layout.size
    head, channels, first = tl.program_id(0), tl.arange(0, layout.padded)[None, :], tl.load(start)
    row = (tl.num_programs(1) - 1 - tl.program_id(1)) * tokens  # the longest work starts first
    rows = (row + tl.arange(0, tokens))[:, None]
    own, inside = (rows * layout.queries.count + head) * size + channels, (rows < count) & (channels < size)
    query = tl.load(queries + own, mask=inside, other=0)
    shared, stop = head // (layout.queries.count // layout.keys.count) * size, first + tl.minimum(row + tokens, count)
    largest, total = tl.full((tokens,), _UNSEEN, tl.float32), tl.zeros((tokens,), tl.float32)
    mixed = tl.zeros((tokens, layout.padded), tl.float32)
    for key in range(tl.maximum(first + row - layout.window + 1, 0), stop, span):
        positions = key + tl.arange(0, span)
        places = positions[:, None] * (layout.keys.count * size) + shared + channels
        cached = (positions < stop)[:, None] & (channels < size)
        keys = tl.load(layout.key_cache + places, mask=cached, other=0)
        scores = capped(tl.dot(query, tl.trans(keys), input_precision="ieee") * layout.scale, layout.cap)
        distances = first + rows - positions[None, :]
        scores = tl.where((distances >= 0) & (distances < layout.window), scores, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores, axis=1))
        weights, fading = tl.exp(scores - largest[:, None]), tl.exp(before - largest)
        total = total * fading + tl.sum(weights, axis=1)
        values = tl.load(layout.value_cache + places, mask=cached, other=0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None], input_precision="ieee")
    tl.store(target + own, mixed / tl.maximum(total, 1.0)[:, None], mask=inside)


@dataclass(frozen=True)
class Attention:
    """An `Attend` step on the card."""

    layout: Layout
    result_type: torch.dtype

    @property
    def span(self) -> int:
        """The most earlier keys that one program takes in decoding."""
        keys: int = _SPAN_BYTES // (self.layout.padded.value * self.layout.key_cache.itemsize)
        return keys

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, start: Tensor, reach: int) -> Tensor:
        """`start` holds the first position, which is at most `reach`, and that is not 0."""
        target = torch.empty_like(q, dtype=self.result_type)
        if len(q) == 1:
            self._one(q, k, v, start, reach, target)
        else:
            self._several(q, k, v, start, target)
        return target

    def _one(self, q: Tensor, k: Tensor, v: Tensor, start: Tensor, reach: int, target: Tensor) -> None:
        layout, launch = self.layout, overlapped(q.device)
        heads, size = layout.queries.count.value, layout.size.value
        earlier = triton.next_power_of_2(min(reach, layout.window.value))
        span = min(self.span, earlier)
        count = earlier // span
        parts, totals = (
            (q.new_empty((heads, count, size)), q.new_empty((heads, count))) if count > 1 else (target, None)
        )
        _attend_row[heads, count](layout, q, k, v, start, parts, totals, span, **launch)
        if count > 1:
            grid = heads, triton.cdiv(size, _MERGED_CHANNELS)
            warps = triton.cdiv(count, 256)
            _merge[grid](parts, totals, target, size, count, _MERGED_CHANNELS, num_warps=warps, **launch)

    def _several(self, q: Tensor, k: Tensor, v: Tensor, start: Tensor, target: Tensor) -> None:
        layout, launch, count = self.layout, overlapped(q.device), len(q)
        heads, queries = layout.queries.count.value, torch.empty_like(q, dtype=layout.key_cache.dtype)
        grid = triton.cdiv(count, _APPENDED_ROWS), heads + layout.keys.count.value
        _append[grid](layout, q, k, v, start, count, queries, _APPENDED_ROWS, **launch)
        tokens = 32 if queries.dtype == torch.float32 else 64
        span = max(min(self.span // 2, tokens), 16)
        grid = heads, triton.cdiv(count, tokens)
        _attend_rows[grid](layout, queries, start, count, target, tokens, span, num_stages=2, **launch)
