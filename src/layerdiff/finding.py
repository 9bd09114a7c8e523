"""What a check tells its user. Plain data: `analysis` fills it in and `report` renders it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["agrees", "diverges", "inconclusive"]
Source = Literal["engine", "file", "server", "capture"]
Status = Literal["reproduced", "tied", "partial"]
Basis = Literal["name", "given", "values", "readers", "pattern", "spelling", "sequence", "shape", "resemblance"]
State = Literal["fixed", "still there", "new", "not checked"]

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
    sequences: list[int] | None = None
    ranks: list[int] | None = None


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
    allowed: bool = False
    """The user accepts it, so it does not decide the verdict."""
    change: State | None = None
    """Against the baseline, if there is one."""

    @property
    def proven(self) -> list[Cause]:
        return [cause for cause in self.causes if cause.status == "reproduced"]

    @property
    def explained(self) -> bool:
        """Whether proven causes account for all of its error. A replay gives a shape only to error that is left."""
        return bool(self.proven) and self.proven == self.causes and not (self.shape and self.evidence_node)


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
class Pairing:
    """One of the engine's tensors with the node that it holds, or with the reason why it was left out."""

    label: str
    node: str = ""
    basis: Basis | None = None
    layout: str = ""
    """How it was read, where that is not the usual way."""
    reason: str = ""
    guess: str = ""
    """The node that it may hold, though it was left out."""


@dataclass
class Provenance:
    """What was run, when, and on what."""

    time: str = ""
    """ISO 8601, in UTC."""
    command: str = ""
    model_fingerprint: str | None = None
    engine_commit: str | None = None
    """Ends in `-dirty` where tracked files had changed."""
    note: str | None = None


@dataclass
class Change:
    """What became of one fault between two runs."""

    state: State
    title: str
    id: str | None = None
    """Of its cause, where one is proven."""
    caveat: str = ""
    """Why it could not be checked now, could not have shown before, or may be another fault."""


@dataclass
class Baseline:
    name: str
    changes: list[Change] = field(default_factory=list)


@dataclass
class Profile:
    """Error over noise along one axis. Each point is the worst of `step` neighbours."""

    step: int
    engine: list[float]
    cause: list[float] | None = None
    """What is left when the faults are replayed."""


@dataclass
class NodeDetail:
    positions: list[int]
    """The position of each point of `by_position`."""
    by_position: Profile
    by_head: Profile | None
    by_channel: Profile
    """Within a head, where there are heads."""
    channel_word: Literal["channel", "key"]
    unpinned_error: float
    """Against a reference that runs from the tokens alone."""
    position: int
    first_column: int
    """Where `engine`, `reference` and `cause` were cut from: around the worst value of the worst row."""
    engine: list[float]
    reference: list[float]
    cause: list[float] | None


@dataclass
class Detail:
    """What only the HTML page shows."""

    nodes: dict[str, NodeDetail]
    token_texts: list[str]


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
    compared: list[str] = field(default_factory=list)
    """What was checked besides `nodes`: `conversion`, `tokens`, `weights`, `token_probs`, `next_token`."""
    pairing: list[Pairing] = field(default_factory=list)
    """Empty where every tensor is what its name says."""
    names: dict[str, list[str]] = field(default_factory=dict, compare=False, repr=False, metadata={"saved": False})
    """The pairing in the form that `names` takes."""
    provenance: Provenance | None = None
    baseline: Baseline | None = None
    detail: Detail | None = field(default=None, compare=False, repr=False, metadata={"saved": False})

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]
