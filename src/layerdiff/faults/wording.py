"""Words for sets of numbers."""

from collections.abc import Iterable, Sequence
from itertools import groupby


def ranges(numbers: Iterable[int], most: int = 5) -> str:
    """`0-3, 7, 9-12`, cut short after `most` runs; a regular stride is named instead."""
    ordered = sorted({int(number) for number in numbers})
    if len(ordered) > most and ordered[1] - ordered[0] > 1:
        stride = ordered[1] - ordered[0]
        if ordered == list(range(ordered[0], ordered[-1] + 1, stride)):
            return f"{ordered[0]}, {ordered[1]}, … {ordered[-1]}"
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    parts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(parts[:most]) + (f", … ({len(ordered)} in all)" if len(parts) > most else "")


def counted(noun: str, numbers: Iterable[int]) -> str:
    """`layer 3` or `layers 0-2`."""
    numbers = list(numbers)
    return f"{noun}{'' if len(numbers) == 1 else 's'} {ranges(numbers)}"


def moves(sources: Sequence[int]) -> str:
    """The first few places that do not hold their own index: `0 for 56, 1 for 57, …`."""
    moved = [f"{source} for {index}" for index, source in enumerate(sources) if source != index]
    return ", ".join(moved[:4]) + (", …" if len(moved) > 4 else "")
