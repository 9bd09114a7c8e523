"""The table of which tensor holds which node."""

from collections.abc import Iterator

from layerdiff.finding import Basis, Report

PAIRING_COLUMNS = ("Tensor", "Node", "Paired by", "Read as", "Left out, because")
GROUNDS: dict[Basis, str] = {
    "name": "name",
    "given": "--names",
    "values": "value",
    "readers": "the tensors computed from it",
    "pattern": "the pattern of the other layers",
    "spelling": "resemblance and a like name",
    "sequence": "resemblance, as are the tensors after it",
    "shape": "shape",
    "resemblance": "resemblance",
}


def pairing_rows(report: Report) -> Iterator[tuple[str, ...]]:
    """What was left out comes first."""
    for each in sorted(report.pairing, key=lambda each: bool(each.node)):
        node = each.node or (each.guess and f"{each.guess}?")
        yield each.label, node, GROUNDS[each.basis] if each.basis else "", each.layout, each.reason
