"""Tokens that get the wrong position, in RoPE or in a learnt table."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import change
from layerdiff.faults.solvers import fit_positions, pair_turns
from layerdiff.faults.varieties import OddRope
from layerdiff.faults.wording import moves
from layerdiff.graph.operations import Embed, Positions
from layerdiff.graph.rope import Rope
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array

_NEEDS = "each token's position is the number of tokens before it, cached ones included"
_FIX = "derive positions from the length of the cache before this call's tokens are added"
_ON = (Rope, Embed)


def _moved(
    site: Site[Rope | Embed], positions: Positions, detail: str = "", rare: bool = False, **params: Any
) -> Iterator[Variant]:
    if isinstance(site.operation, Rope) or site.operation.position_table:
        yield Variant(change(positions=positions), detail, params, rare)


@fault("position.offset", _ON, does="Positions are shifted", needs=_NEEDS, fix=_FIX)
def _offset(site: Site[Rope | Embed]) -> Iterator[Variant | Family]:
    def shifted(offset: float, run: Run) -> Array:
        return run.positions + offset

    def shifted_by(sign: int, distance: float) -> Edit:
        return change(positions=partial(shifted, sign * distance))

    usual = {1, -1, 2}
    found = _read_positions(site)
    offsets = (
        set() if found is None or not site.own else set(np.unique((found - site.run.positions)[site.own.rows]).tolist())
    )
    for offset in usual | {-2} | (offsets - {0} if len(offsets) <= 2 else set()):
        yield from _moved(site, partial(shifted, offset), f"by {offset:+}", offset == -2, offset=offset)
    if isinstance(site.operation, Rope) and not site.own and site.onsets:  # slow pairs lead the fit to any offset
        for sign, name in {1: "ahead by", -1: "behind by"}.items():
            yield Family(name, partial(shifted_by, sign), (3, 6, 10, 16, 32, 64), rare=True)


@fault(
    "position.zero",
    _ON,
    does="Positions have no effect: every token is at position 0, or RoPE is skipped",
    needs=_NEEDS,
    fix="make sure that the position reaches the kernel, and that the kernel runs",
)
def _zero(site: Site[Rope | Embed]) -> Iterator[Variant]:
    yield from _moved(site, lambda run: run.positions * 0)


@fault("position.restarts", _ON, does="Positions start again from 0 in each forward call", needs=_NEEDS, fix=_FIX)
def _restarts(site: Site[Rope | Embed]) -> Iterator[Variant]:
    if site.run.calls.any():
        yield from _moved(site, lambda run: run.positions - run.call_start)


@fault("position.per_call", _ON, does="Positions are derived wrongly from the forward call", needs=_NEEDS, fix=_FIX)
def _per_call(site: Site[Rope | Embed]) -> Iterator[Variant]:
    forms: dict[str, Positions] = {
        "all tokens of a call get its first position": lambda run: run.call_start,
        "all tokens of a call get its last position": lambda run: run.call_stop - 1,
        "the past length includes the call itself": lambda run: run.positions + run.call_stop - run.call_start,
        "the past length is added twice": lambda run: run.positions + run.call_start,
        "the past length counts calls, not tokens": lambda run: run.positions - run.call_start + run.calls,
        "the past length is that of the previous call alone": lambda run: (
            run.positions - run.call_start + np.append(0, run.call_lengths)[run.calls]
        ),
    }
    for index, (form, positions) in enumerate(forms.items()):
        yield from _moved(site, positions, form, index > 0, form=form)


@fault(
    "position.limit",
    _ON,
    does="Positions stop or wrap at a limit",
    needs=_NEEDS,
    fix="advance the position at every step, and size position tables for the whole context",
)
def _limit(site: Site[Rope | Embed]) -> Iterator[Variant]:
    def stuck(last: int, run: Run) -> Array:
        return run.positions.clip(max=last)

    def wrapped(period: int, run: Run) -> Array:
        return run.positions % period

    for onset in site.onsets:
        yield from _moved(site, partial(stuck, onset - 1), f"stuck at {onset - 1}", last=onset - 1)
        yield from _moved(site, partial(wrapped, onset), f"back to 0 at {onset}", period=onset)


@fault(
    "position.head_axis",
    Rope,
    does="RoPE takes each head's index for the position",
    needs=_NEEDS,
    fix="broadcast the cosine and sine tables over the heads; the axes of tokens and heads have changed places",
)
def _head_axis(site: Site[Rope]) -> Iterator[Variant]:
    yield Variant(change(OddRope, by_head=True), rare=True)


@fault("position.other", _ON, does="Tokens get other positions", needs=_NEEDS, fix=_FIX)
def _other(site: Site[Rope | Embed]) -> Iterator[Variant]:
    found = _read_positions(site)
    if found is not None and (found != site.run.positions).any():
        yield Variant(change(positions=lambda run: found), moves(found.tolist()), solved=True)


def _read_positions(site: Site[Rope | Embed]) -> Array | None:
    """The position `[tokens]` that each captured row shows."""
    evidence, operation = site.own, site.operation
    if evidence is None:
        return None
    found = site.run.positions.copy()
    wrong = np.flatnonzero(evidence.wrong)
    if isinstance(operation, Rope):
        turns = pair_turns(evidence, operation)[wrong]
        found[evidence.rows[wrong]] = fit_positions(turns, operation.frequencies, max(2 * len(found), 1100))
    elif operation.position_table:
        table = operation.position_table.read(site.store)
        learnt = evidence.observed[wrong] - operation.table.rows(site.store, site.run.tokens[evidence.rows[wrong]])
        found[evidence.rows[wrong]] = (np.square(table).sum(axis=1) - 2 * learnt @ table.T).argmin(axis=1)
    return found
