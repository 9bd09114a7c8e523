"""Checks the records that are not a node's values."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array

if TYPE_CHECKING:
    from layerdiff.analysis.binding import Binding


def check_extras(binding: "Binding", model: Model, expected: Callable[[str, Array], Array]) -> SideResult:
    return SideResult(gaps=[f"{name} was not compared." for name in dict(binding.extras)])
