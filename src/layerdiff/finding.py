"""What a check tells its user. Plain data: `analysis` fills it in and `report` renders it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["agrees", "diverges", "inconclusive"]
Source = Literal["engine", "file", "server", "capture"]
Status = Literal["reproduced", "tied", "partial"]

EXIT_STATUS: dict[Verdict, int] = {"agrees": 0, "diverges": 1, "inconclusive": 3}


@dataclass
class Cause:
    """A wrong computation that gives the engine's numbers."""

    kind: str
    id: str
    status: Status
    params: dict[str, Any] = field(default_factory=dict)
    engine_does: str = ""
    model_needs: str = ""
    fix: str = ""
    operations: list[str] = field(default_factory=list)
    """The operations that it changes, captured or not, without their layer."""
    error: float | None = None
    """Relative error that is left under this cause."""
    same_maths: list[str] = field(default_factory=list)
    """Ids of other faults that are the same computation."""


@dataclass
class Extent:
    """Where a fault holds. None means everywhere that this input shows."""

    text: str = ""
    layers: list[int] | None = None
    heads: list[int] | None = None
    positions: list[int] | None = None
    calls: list[int] | None = None


@dataclass
class Impact:
    """How much one thing alone changes the next-token distribution, averaged over positions."""

    kl_divergence: float
    top1_agreement: float


@dataclass
class Finding:
    """One fault."""

    title: str
    source: Source = "engine"
    nodes: list[str] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    scope: Extent = field(default_factory=Extent)
    evidence_node: str | None = None
    """The node at which `error`, `noise` and each cause's error were measured."""
    error: float | None = None
    noise: float | None = None
    shape: str = ""
    """The error's shape in words."""
    next_step: str = ""
    """What to capture or run to settle a tie or an unexplained error."""
    impact: Impact | None = None
    ruled_out: list[str] = field(default_factory=list)
    """Ids of faults that would have shown here and do not fit."""
    untestable: list[str] = field(default_factory=list)
    """Ids of faults that change nothing measurable on this input."""


@dataclass
class NodeResult:
    """One row of the per-node table. `error` and `noise` are RMS over rows of relative L2."""

    name: str
    engine_name: str
    status: Literal["agrees", "diverges", "unjudged"]
    format: str
    rows: int
    columns: int
    error: float
    noise: float
    excess: float
    """Error over its limit, by the worst of whole tensor, row, channel and single value. Above 1 fails."""
    l2: float
    linf: float
    min: float
    max: float
    mean: float
    first_bad_position: int | None = None
    first_bad_head: int | None = None
    first_bad_channel: int | None = None


@dataclass
class Report:
    """The result of a check."""

    verdict: Verdict
    summary: str
    """How much was checked, and at what precision."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Differences that are not faults."""
    gaps: list[str] = field(default_factory=list)
    """What was not checked: tensors left out, and what this input could not show."""
    nodes: list[NodeResult] = field(default_factory=list)
    model: str = ""
    precision: str = ""
    tokens: list[int] = field(default_factory=list)
    calls: list[int] = field(default_factory=list)
    """The number of tokens in each forward call."""

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]
