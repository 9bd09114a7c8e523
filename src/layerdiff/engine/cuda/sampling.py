"""Chooses each token on the card, and leaves it there as the input of the next call."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerdiff.engine.cuda.launching import await_inputs, let_next_start, overlapped
from layerdiff.engine.sampler import InferenceFailed, Sampler
from layerdiff.numerics.sampling import Filters

_BLOCK = 1024


def filtered(logits: Tensor, filters: Filters, seen: Tensor) -> Tensor:
    """Logits whose softmax is `filters.probabilities`, or at temperature 0 whose largest is the choice."""
    if filters.repetition_penalty != 1:
        penalty = max(filters.repetition_penalty, 1e-6)
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    if not filters.temperature:
        return logits
    logits = (logits - logits.max()) / max(filters.temperature, 1e-30)
    bound = logits.new_full((1,), math.log(filters.min_p) if filters.min_p else -math.inf)
    if 0 < filters.top_k < len(logits) or filters.top_p < 1:
        ranked = logits.sort(descending=True).values
        if 0 < filters.top_k < len(logits):
            bound = bound.maximum(ranked[filters.top_k - 1])
            ranked = ranked.masked_fill(ranked < ranked[filters.top_k - 1], -math.inf)
        if filters.top_p < 1:
            totals = ranked.exp().cumsum(0, dtype=torch.float64)
            bound = bound.maximum(ranked.gather(0, (totals < filters.top_p * totals[-1]).sum(0, keepdim=True)))
    return logits.masked_fill(logits < bound, -math.inf)


@triton.jit
def _best_of_blocks(
    logits: tl.tensor,
    seed: tl.tensor,
    start: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """With a seed, Gumbel noise is added: the largest is then a draw from the softmax."""
    let_next_start(overlap)
    places = tl.program_id(0) * block + tl.arange(0, block)
    await_inputs(overlap)
    values = tl.load(logits + places, mask=places < size, other=-float("inf"))
    if seed is not None:
        values -= tl.log(-tl.log(tl.maximum(tl.rand(tl.load(seed) + tl.load(start), places), 1e-30)))
    best, index = tl.max(tl.where(values == values, values, float("inf")), axis=0, return_indices=True)
    tl.store(scores + tl.program_id(0), best)
    tl.store(ids + tl.program_id(0), tl.program_id(0) * block + index)


@triton.jit(do_not_specialize=["count"])
def _advance(
    scores: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    seen: tl.tensor,
    chosen: tl.tensor,
    blocks: tl.constexpr,
    padded: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    places = tl.arange(0, padded)
    await_inputs(overlap)
    values = tl.load(scores + places, mask=places < blocks, other=-float("inf"))
    candidates, position = tl.load(ids + places, mask=places < blocks, other=2**30), tl.load(start) + count
    best = tl.max(values)
    token = tl.min(tl.where(values == best, candidates, 2**30))
    tl.store(tokens, token)
    tl.store(start, position)
    tl.store(seen + token, True)
    tl.store(chosen + position, tl.where(tl.abs(best) < float("inf"), token, -1))


class CardSampler:
    def __init__(self, vocabulary: int, context: int, device: torch.device) -> None:
        self._seen = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        self._seed = torch.zeros(1, dtype=torch.int64, device=device)
        # The card writes straight into the host's memory, so that no copy stands between two tokens.
        self._chosen = torch.zeros(context + 1, dtype=torch.int32, pin_memory=device.type == "cuda")

    def begin(self, sampler: Sampler) -> None:
        if sampler.filters.temperature:
            self._seed.fill_(int(sampler.random.integers(1 << 62)))
        if sampler.filters.repetition_penalty != 1:
            self._seen.zero_()[list(sampler.seen)] = True

    def advance(self, logits: Tensor, filters: Filters, tokens: Tensor, start: Tensor) -> None:
        """After a call on `tokens`, put the choice in the first of them, and move `start` to its position."""
        logits, blocks = filtered(logits, filters, self._seen), triton.cdiv(len(logits), _BLOCK)
        best, launch = (logits.new_empty(blocks), tokens.new_empty(blocks)), overlapped(logits.device)
        seed = self._seed if filters.temperature else None
        _best_of_blocks[(blocks,)](logits, seed, start, *best, len(logits), _BLOCK, **launch)
        state = tokens, start, len(tokens), self._seen, self._chosen
        _advance[(1,)](*best, *state, blocks, triton.next_power_of_2(blocks), num_warps=1, **launch)

    def token_at(self, position: int) -> int:
        """Valid once the call that chose it has ended."""
        token = int(self._chosen[position])
        if token < 0:
            raise InferenceFailed(f"The logits for position {position} are not finite")
        return token
