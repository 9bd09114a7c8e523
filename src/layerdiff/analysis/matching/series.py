"""Gathers records into series: the pieces of what may be one node's values, one for each call or token."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerdiff.graph.run import Run
from layerdiff.trace.trace import Record

NUMBER = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True, eq=False)
class Stray:
    """A record whose node is not settled."""

    record: Record
    place: int
    """In order of recording or, where the format has lost that, of names."""
    claims: tuple[str, ...] = ()
    """The nodes that its name stands for."""
    firm: bool = False
    """The user made that claim, so only its layout is open."""


Series = tuple[Stray, ...]


def groupings(strays: Sequence[Stray], run: Run) -> Iterator[list[Series]]:
    """Each way to gather some of the strays. Shapes and values decide between the ways, which may overlap."""
    by_name: dict[str, list[Stray]] = defaultdict(list)
    for stray in strays:
        by_name[stray.record.name].append(stray)
    lone: list[Stray] = []
    for named in by_name.values():
        if len(named) == 1:
            lone += named
        elif all(each.record.call is not None or each.record.positions is not None for each in named):
            yield _by_turn(named)
        else:
            yield [tuple(named)]
            yield from _periodic(named, run)
            lone += [] if named[0].claims else named
    unclaimed = [each for each in lone if not each.claims and len(by_name[each.record.name]) == 1]
    if len(run) > 1:
        yield from _by_number(unclaimed, run)
        yield from _periodic(unclaimed, run)
    for each in lone:
        yield [(each,)]


def _by_turn(named: list[Stray]) -> list[Series]:
    """A name that every layer uses comes several times in a call. Its nth turn in each call is one tensor."""
    turns: Counter[object] = Counter()
    found: dict[int, list[Stray]] = defaultdict(list)
    for stray in named:
        moment = stray.record.call, stray.record.positions
        found[turns[moment]].append(stray)
        turns[moment] += 1
    return [tuple(each) for each in found.values()]


def _periodic(strays: list[Stray], run: Run) -> Iterator[list[Series]]:
    """Every call, or every token, recorded the same tensors in the same order."""
    for count in {len(run.call_lengths), len(run)} - {1, len(strays)}:
        period, rest = divmod(len(strays), count)
        if period and not rest:
            yield [tuple(strays[first::period]) for first in range(period)]


def _by_number(strays: list[Stray], run: Run) -> Iterator[list[Series]]:
    """One of the numbers in a name counts calls or tokens, as in `step3_layer0_q`."""
    groups: dict[tuple[str, str], list[tuple[int, Stray]]] = defaultdict(list)
    for stray in strays:
        name = stray.record.name
        for number in NUMBER.finditer(name):
            groups[name[: number.start()], name[number.end() :]].append((int(number[0]), stray))
    for group in groups.values():
        if len(group) > 1 and len(group) in (len(run.call_lengths), len(run)):
            yield [tuple(stray for _, stray in sorted(group, key=lambda each: each[0]))]
