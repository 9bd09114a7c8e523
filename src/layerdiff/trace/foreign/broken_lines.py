"""Printed lines that a crash cut short, or that other output ran into.

Under `2>&1` that is usual: standard output is written in blocks, and the other stream lands between any two bytes.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from layerdiff.trace.foreign.digits import Printed
from layerdiff.trace.foreign.printed_lines import read_line

_DECIMALS = re.compile(r"[0-9]\.[0-9]{2}")


def read_printed_lines(lines: Sequence[str]) -> tuple[list[Printed], list[str], bool]:
    """What can be trusted, the labels that lost lines, and whether the last line was stopped midway."""
    read = [read_line(line) for line in lines]
    longest: dict[object, int] = {}
    for each in (each for line in read for each in line):
        longest[_kind(each)] = max(longest.get(_kind(each), 0), len(each.numbers))

    def is_broken(line: Printed) -> bool:
        return not line.closed and (_ends_oddly(line) or len(line.numbers) < longest[_kind(line)])

    cut_short = any(map(is_broken, read[-1]))
    lost, kept = dict(_lost_lines(lines, read)), []
    # Only its turn tells which token a line is of, so a label that lost one cannot go on.
    ended: dict[str, None] = {}
    for index, line in enumerate(read[:-1] if cut_short else read):
        if index in lost:
            ended[lost[index]] = None
            continue
        for each in line:
            if is_broken(each) and "statistics" not in each.attributes:
                each = replace(each, numbers=each.numbers[:-1])
                if 2 * len(each.numbers) < longest[_kind(each)]:
                    ended[each.name] = None
                    continue
            if each.position is not None or each.name not in ended:
                kept.append(each)
    return kept, list(ended), cut_short


def _lost_lines(lines: Sequence[str], read: Sequence[list[Printed]]) -> Iterator[tuple[int, str]]:
    """Labels come in a cycle. Gives each line of stray numbers that stands where one is missing, with that label."""
    counts = Counter(line[0].name for line in read if line)
    regular = [(index, line[0].name) for index, line in enumerate(read) if line and counts[line[0].name] > 1]
    successions = Counter(pairwise(label for _, label in regular))
    following = dict(pair for pair, _ in reversed(successions.most_common()))
    for (start, before), (stop, after) in pairwise(regular):
        missing = following[before]
        if following.get(missing) == after:
            strays = [index for index in range(start + 1, stop) if len(_DECIMALS.findall(lines[index])) > 1]
            # Where there is only one label, none is ever out of turn. Then only the end of a line tells.
            yield from ((index, missing) for index in strays if missing != after or _is_remnant(lines[index]))


def _is_remnant(line: str) -> bool:
    return not any(map(str.isalpha, line.replace("e-", "").replace("e+", "")))


def _kind(line: Printed) -> object:
    return line.name, line.rows, *line.attributes


def _ends_oddly(line: Printed) -> bool:
    """Whether the last number has fewer decimals than all before it."""
    decimals = [len(number.partition(".")[2]) for number in line.numbers]
    fixed = len(set(decimals[:-1])) == 1 and line.numbers[-1][-1].isdigit()
    return fixed and decimals[-1] < decimals[0]
