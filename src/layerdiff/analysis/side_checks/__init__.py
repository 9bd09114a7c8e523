"""Checks beside the replay: of the capture itself, and of records that are not a node's values."""

from layerdiff.analysis.side_checks.extras import check_extras
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.analysis.side_checks.screening import screen

__all__ = ["SideResult", "check_extras", "screen"]
