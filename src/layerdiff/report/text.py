"""Words and figures that every renderer writes alike."""

import math
from collections.abc import Iterable


def printable(text: object) -> str:
    """One line, with control characters spelt out: names from a trace must not steer the terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text))


def figure(value: float, digits: int = 2) -> str:
    """A measurement, to `digits` significant digits."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if 10**digits - 1 <= abs(value) < 1e6:
        return f"{value:.0f}"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(names: Iterable[str], limit: int) -> str:
    """The distinct names, at most `limit` of them."""
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - limit
    return ", ".join(distinct) if rest <= 1 else f"{', '.join(distinct[:limit])} and {rest} more"
