"""Lays out the nodes as a map of operations by layers."""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from layerdiff.finding import NodeResult, Report
from layerdiff.graph.names import layer_of, role_of
from layerdiff.report.text import figure

SHADES = {"≤ 3": 3, "≤ 10": 10, "≤ 100": 100, "≤ 1,000": 1e3, "≤ 10,000": 1e4, "more": math.inf}
"""The upper end of each colour, in error over noise."""
_ROOMY = 40  # layers; with more, a cell has room for one digit


@dataclass(frozen=True)
class Cell:
    index: int
    """Of its node in the report."""
    shade: str
    mark: str
    """Says the status without colour."""
    label: str


@dataclass(frozen=True)
class NodeMap:
    layers: list[int]
    rows: dict[str, dict[int | None, Cell]]
    """By operation, then by layer."""

    @property
    def roomy(self) -> bool:
        return len(self.layers) <= _ROOMY

    @property
    def label_step(self) -> int:
        return 1 if len(self.layers) <= _ROOMY // 2 else 2 if self.roomy else 5


def over_noise(node: NodeResult) -> float:
    """To two digits, since the noise is an estimate."""
    return 0.0 if node.error == 0 else float(f"{node.error / node.noise:.2g}") if node.noise else math.inf


def findings_by_node(report: Report) -> dict[str, list[int]]:
    """The numbers of the findings that blame each node."""
    numbers = defaultdict(list)
    for number, finding in enumerate(report.findings, 1):
        for name in finding.nodes:
            numbers[name].append(number)
    return numbers


def lay_out(report: Report) -> NodeMap:
    layers = sorted({layer for node in report.nodes if (layer := layer_of(node.name)) is not None})
    result, numbers = NodeMap(layers, {}), findings_by_node(report)
    for index, node in enumerate(report.nodes):
        ratio = over_noise(node)
        shade = str(bisect_left(list(SHADES.values()), math.inf if math.isnan(ratio) else ratio))
        mark, label = "", f"{node.name} {node.status}, {figure(ratio)} × noise"
        if node.status == "unjudged":
            shade, mark, label = "unjudged", "?", f"{node.name} was not judged"
        elif node.status == "diverges":
            mark = "+".join(map(str, numbers[node.name][: 3 if len(layers) < 20 else 1 + result.roomy])) or "✕"
        result.rows.setdefault(role_of(node.name), {})[layer_of(node.name)] = Cell(index, shade, mark, label)
    return result
