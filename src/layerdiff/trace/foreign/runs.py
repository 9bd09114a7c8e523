"""Files that hold several engines' runs. `PATH#NAME` picks one."""

from collections.abc import Mapping
from typing import TypeVar

from layerdiff.errors import InputError

Content = TypeVar("Content")


def choose_run(runs: Mapping[str, Content], wanted: str | None, origin: str) -> Content:
    if wanted is None and len(runs) == 1:
        return next(iter(runs.values()))
    if wanted is None or wanted not in runs:
        path = origin if wanted is None else origin.rpartition("#")[0]
        raise InputError(f"{path} holds the runs {', '.join(runs)}. Name one, as in '{path}#{next(iter(runs))}'.")
    return runs[wanted]
