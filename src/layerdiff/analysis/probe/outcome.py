"""What one stage of a probe adds to the report."""

from dataclasses import dataclass, field
from typing import Any

from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.faults.described import DESCRIBED
from layerdiff.finding import Extent, Finding, Status


@dataclass
class Outcome(SideResult):
    """`checked` counts what was judged. A stage that judged nothing is not listed as checked."""

    doubts: list[str] = field(default_factory=list)
    """Reasons why the probe cannot end in agreement."""

    @property
    def passed(self) -> bool:
        return bool(self.checked) and not self.findings and not self.doubts

    def has(self, *fault_ids: str) -> bool:
        return any(cause.id in fault_ids for finding in self.findings for cause in finding.causes)

    def blame(self, fault_id: str, evidence: str, status: Status = "reproduced", **params: Any) -> None:
        """Add a fault of the catalogue, unless it is there already."""
        if not self.has(fault_id):
            fault = DESCRIBED[fault_id]
            causes = [fault.cause("", status, **params)]
            self.findings.append(Finding(fault.explanation, "server", [], causes, Extent(evidence)))

    def unexplained(self, title: str, evidence: str, next_step: str) -> None:
        self.findings.append(Finding(title, "server", scope=Extent(evidence), next_step=next_step))
