"""The built-in engine uses the nodes' own names, and its traces say how its backend rounds."""

from typing import Any, get_args

from layerdiff.dialects.translation import Translation
from layerdiff.errors import InputError
from layerdiff.models.model import Model
from layerdiff.numerics.formats import format_named
from layerdiff.numerics.precision import Point, Precision
from layerdiff.trace.trace import Trace


def declare(precision: Precision, planted: str) -> dict[str, Any]:
    """The metadata that `translate` reads."""
    rounding = {
        "working": precision.working.name,
        "points": {point: each.name for point, each in precision.points.items()},
        "operands_follow_weights": precision.operands_follow_weights,
        "quantised_operands": precision.quantised_operands,
    }
    return {"engine": "builtin", "rounding": rounding, "planted": planted}


def translate(trace: Trace, model: Model) -> Translation:
    try:
        rounding = trace.metadata["rounding"]
        points = {point: format_named(name) for point, name in rounding["points"].items() if point in get_args(Point)}
        flags = bool(rounding["operands_follow_weights"]), bool(rounding["quantised_operands"])
        precision = Precision(format_named(rounding["working"]), points, *flags)
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{trace.origin} does not say how the built-in engine rounded. Capture it again.") from None
    notes = [f"The engine ran with a planted fault: {planted}."] if (planted := trace.metadata.get("planted")) else []
    return Translation([(record.name, record) for record in trace.records], precision, notes)
