"""The numbers that the page's script plots, with no more digits than a plot can show."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from layerdiff.finding import NodeDetail, NodeResult, Profile, Report
from layerdiff.report.html.node_map import findings_by_node, over_noise
from layerdiff.report.text import figure, printable
from layerdiff.report.trace_results import DiffReport

Json = dict[str, Any]


def plot_data(report: Report) -> Json:
    details = report.detail.nodes if report.detail else {}
    numbers = findings_by_node(report)
    return {
        "nodes": [_node(node, details.get(node.name)) | {"findings": numbers[node.name]} for node in report.nodes],
        "depth": depth_lines(report),
        "tokens": [printable(text) for text in report.detail.token_texts] if report.detail else [],
    }


def depth_lines(report: Report) -> list[Json]:
    """Relative error at each tensor, in order of execution."""

    def line(name: str, style: str, points: Iterable[tuple[str, float | None]]) -> list[Json]:
        kept = {printable(tensor): value for tensor, value in points if value is not None}
        return (
            [{"name": name, "style": style, "tensors": list(kept), "values": _rounded(kept.values(), 2)}]
            if kept
            else []
        )

    if isinstance(report, DiffReport):
        lines = []
        for pair in report.pairs:
            lines += line(" against ".join(pair.sides), "pair", ((each.name, each.error) for each in pair.tensors))
        return lines + line(
            "limit", "noise", ((each.name, each.limit) for pair in report.pairs for each in pair.tensors)
        )
    details = report.detail.nodes if report.detail else {}
    judged = [node for node in report.nodes if node.status != "unjudged"]
    return [
        *line("noise", "noise", ((node.name, node.noise) for node in report.nodes)),
        *line("not pinned", "unpinned", ((name, each.unpinned_error) for name, each in details.items())),
        *line("pinned, agrees", "agrees", ((node.name, node.error) for node in judged if node.status == "agrees")),
        *line("pinned, diverges", "diverges", ((node.name, node.error) for node in judged if node.status != "agrees")),
    ]


def _node(node: NodeResult, detail: NodeDetail | None) -> Json:
    first_bad = {"position": node.first_bad_position, "head": node.first_bad_head, "channel": node.first_bad_channel}
    facts = {
        "Engine's name": printable(node.engine_name),
        "Captured": f"{node.rows} × {node.columns}, {printable(node.format)}",
        "Error": f"{figure(node.error)}, or {figure(over_noise(node))} × noise",
        "Not pinned": detail and figure(detail.unpinned_error),
        "Range": f"{figure(node.min, 3)} to {figure(node.max, 3)}",
        "First bad": ", ".join(f"{axis} {index}" for axis, index in first_bad.items() if index is not None),
    }
    listed = {label: text for label, text in facts.items() if text}
    return {"name": printable(node.name), "status": node.status, "facts": listed, "detail": detail and _detail(detail)}


def _detail(detail: NodeDetail) -> Json:
    def distance(values: list[float] | None) -> list[float | None] | None:
        # Taken before rounding: a small fault lies in digits that the values themselves lose.
        return _rounded(values and [one - other for one, other in zip(values, detail.reference, strict=True)], 3)

    return asdict(detail) | {
        "unpinned_error": None,
        **{axis: _profile(getattr(detail, axis)) for axis in ("by_position", "by_head", "by_channel")},
        **{side: _rounded(getattr(detail, side), 3) for side in ("engine", "reference", "cause")},
        "engine_distance": distance(detail.engine),
        "cause_distance": distance(detail.cause),
    }


def _profile(profile: Profile | None) -> Json | None:
    if profile is None:
        return None
    return {"step": profile.step, "engine": _rounded(profile.engine, 2), "cause": _rounded(profile.cause, 2)}


def _rounded(values: Iterable[float] | None, digits: int) -> list[float | None] | None:
    """JSON has no NaN, and a plot leaves a gap at null."""
    if values is None:
        return None
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values]
