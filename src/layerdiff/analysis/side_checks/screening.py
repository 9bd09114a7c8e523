"""Looks for faults of the capture before the engine is judged."""

from typing import TYPE_CHECKING

from layerdiff.analysis.side_checks.corruption import SAMPLE, find_corruption, report_corruption
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.models.model import Model

if TYPE_CHECKING:
    from layerdiff.analysis.binding import Binding


def screen(binding: "Binding", model: Model) -> SideResult:
    result = SideResult()
    if "logits" in binding.observed:
        kind = find_corruption(binding.observed["logits"].load()[:, :SAMPLE], printed=False)
        if kind and kind.telling:
            report_corruption({"logits": kind}, result)
    return result
