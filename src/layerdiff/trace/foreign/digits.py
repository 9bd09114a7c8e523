"""What printed numbers tell of the values behind them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerdiff.numerics.formats import BFLOAT16, FLOAT16, Array
from layerdiff.trace.trace import Record

# Atomic: if 0.5 could also be read as 0 and .5, a row that does not match would take exponential time.
NUMBER = (
    r"[-+]?(?>(?:[0-9]+\.(?:[0-9]+|(?=[\s,\]e]))|\.?[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
    r"|(?i:nan(?:\(\w+\))?|inf(?:inity)?))(?![\w%])"
)

_PARTS = re.compile(r"[-+]?([0-9]*)\.?([0-9]*)(?:[eE]([-+]?[0-9]+))?")
_TYPES = {"f16": "float16", "fp16": "float16", "float16": "float16", "bf16": "bfloat16", "bfloat16": "bfloat16"}


@dataclass(frozen=True)
class Printed:
    """One line's numbers, as text."""

    name: str
    numbers: Sequence[str]
    position: int | None = None
    type: str = ""
    attributes: dict[str, Any] = field(default_factory=lambda: {"cut": True})
    rows: int = 1
    closed: bool = False
    """A bracket or an ellipsis follows the numbers, so none of them is lost or cut."""


def parse_numbers(numbers: Iterable[str]) -> Array:
    with np.errstate(over="ignore"):
        return np.array([float(number.partition("(")[0]) for number in numbers], np.float32)


def type_named(declared: str) -> str | None:
    """The 16-bit type that an engine means by `declared`."""
    return _TYPES.get(declared.lower())


def to_records(lines: Sequence[Printed]) -> list[Record]:
    """Digits are counted over all the lines of a name, because writers drop trailing zeros."""
    by_name: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for line in lines:
        by_name[line.name, "statistics" in line.attributes] += line.numbers
    steps = {key: _last_digit(numbers) for key, numbers in by_name.items()}
    finest = min(filter(None, steps.values()), default=1e-6)
    parsed = [
        (line, parse_numbers(line.numbers), steps[line.name, "statistics" in line.attributes] or finest)
        for line in lines
    ]
    shown = _type_shown(parsed)
    return [
        Record.holding(
            line.name,
            values.reshape(line.rows, -1) if line.rows > 1 else values,
            type=type_named(line.type) or shown,
            positions=None if line.position is None else (line.position,),
            step=step,
            attributes=line.attributes,
        )
        for line, values, step in parsed
    ]


def _last_digit(numbers: Iterable[str]) -> float:
    """The size of the last digit, whether the format fixes decimals or significant digits. 0 if all are whole."""
    places, lengths, fractional = [], [], False
    for match in filter(None, map(_PARTS.fullmatch, numbers)):
        whole, decimals, exponent = match.groups()
        if length := len((whole + decimals).lstrip("0")):
            places.append(int(exponent or 0) - len(decimals))
            lengths.append(length)
            fractional |= len(decimals) > 1 or decimals > "0" or exponent is not None
    if not fractional:
        return 0.0
    largest = max(place + length for place, length in zip(places, lengths, strict=True))
    return 10.0 ** min(max(min(places), largest - max(lengths)), 38)


def _type_shown(parsed: Sequence[tuple[Printed, Array, float]]) -> str:
    """The narrowest type that the digits do not rule out: its grid holds most values that have digits to spare."""
    values, steps = [], []
    for line, numbers, step in parsed:
        if "statistics" in line.attributes:  # only the extremes are values of the tensor
            numbers = numbers[[key in ("min", "max") for key in line.attributes["statistics"]]]
        values.append(numbers[np.isfinite(numbers)])
        steps.append(np.full(len(values[-1]), step))
    flat, step_sizes = np.concatenate(values), np.concatenate(steps)
    for each in (BFLOAT16, FLOAT16):
        telling = np.abs(flat) * 2.0**-each.bits > 2 * step_sizes
        on_grid = np.abs(each.round(flat) - flat) <= 0.51 * step_sizes
        if on_grid[telling].sum() >= 0.7 * telling.sum():
            return each.name
    return "float32"
