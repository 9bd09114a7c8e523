"""What a side check adds to a report."""

from collections.abc import Callable
from dataclasses import dataclass, field

from layerdiff.finding import Cause, Finding
from layerdiff.numerics.formats import Array

Expected = Callable[[str, Array], Array]
"""Replays some rows of a node: `[lanes, rows, width]`, exact in lane 0 and with an engine's noise in the others."""


@dataclass
class SideResult:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    distrusted: set[str] = field(default_factory=set)
    """Nodes whose captured values are not the engine's, so that they must be neither pinned nor judged."""
    checked: int = 0
    """The number of tensors that were compared."""

    def add_capture_fault(self, fault: str, title: str, fix: str, nodes: list[str], evidence: str) -> None:
        cause = Cause("capture", f"capture.{fault}", "reproduced", engine_does=title, fix=fix)
        self.findings.append(Finding(title, "capture", nodes, [cause], shape=evidence))
        self.distrusted.update(nodes)
