"""What `diff` and `show` tell their user. Plain data."""

from dataclasses import dataclass, field
from typing import Literal

from layerdiff.finding import Report, Verdict


@dataclass
class Spread:
    min: float
    max: float
    mean: float


@dataclass
class Mismatch:
    index: list[int]
    """In the tensor's own shape or, where rows were lined up by token, `[position, column]`."""
    first: float
    second: float


@dataclass
class TensorDiff:
    """One pair of tensors. `error` is RMS over rows of relative L2, with the second as the reference."""

    name: str
    labels: list[str]
    shapes: list[list[int]]
    status: Literal["agrees", "diverges", "shape mismatch"]
    error: float | None = None
    limit: float | None = None
    l2: float | None = None
    linf: float | None = None
    mean_difference: float | None = None
    spreads: list[Spread] = field(default_factory=list)
    not_finite: int = 0
    """The number of places with NaN on either side, or infinity on one."""
    mismatches: int | None = None
    """The number of values beyond fixed limits, where there are any."""
    first_mismatch: Mismatch | None = None
    relation: str = ""
    """What turns the second into the first, where that is simple."""


@dataclass
class PairDiff:
    """Two of the traces, by their letters."""

    sides: list[str]
    verdict: Verdict
    precision: str
    first_divergence: str | None = None
    onset: Literal["jump", "drift"] | None = None
    tensors: list[TensorDiff] = field(default_factory=list)
    only_in: dict[str, list[str]] = field(default_factory=dict)


@dataclass(repr=False)
class DiffReport(Report):
    traces: dict[str, str] = field(default_factory=dict)
    """Each trace's path, by its letter."""
    pairs: list[PairDiff] = field(default_factory=list)
    odd_one_out: str | None = None
    """The path of the one trace that differs while all the others agree."""


@dataclass
class TensorSummary:
    """All the records of one name. Statistics are over the finite values."""

    name: str
    node: str | None
    type: str
    shape: list[int]
    """Of the first record."""
    records: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int = 0
    infinite: int = 0
    beyond_float16: int = 0
    same_as: str | None = None
    """An earlier tensor with the very same values."""


@dataclass(repr=False)
class Listing(Report):
    """Nothing is compared, so the verdict is `inconclusive` unless the capture is faulty."""

    tensors: list[TensorSummary] = field(default_factory=list)
