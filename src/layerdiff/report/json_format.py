"""The JSON report, written and read. JSON has no NaN or infinity, so those are the strings below."""

import json
import math
import types
import typing
from dataclasses import Field, fields, is_dataclass
from typing import Any

from layerdiff.errors import InputError
from layerdiff.finding import Report
from layerdiff.untrusted import parse_json, parsing

SCHEMA = 1
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def to_json(report: Report) -> str:
    return json.dumps({"schema": SCHEMA, **_plain(report)}, indent=1, allow_nan=False) + "\n"


def from_json(text: str | bytes, origin: str = "The text") -> Report:
    """Keys that this version does not know are passed over."""
    with parsing(origin, "a layerdiff report", "Pass a .json file from --report."):
        content = parse_json(text.encode() if isinstance(text, str) else text, origin)
        if content["schema"] != SCHEMA:
            raise InputError(f"{origin} has report schema {content['schema']!r}. Upgrade layerdiff to read it.")
        report: Report = _typed(Report, {"summary": "", **content})
    return report


def _saved_fields(kind: Any) -> list[Field[Any]]:
    return [each for each in fields(kind) if each.metadata.get("saved", True)]


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name)) for each in _saved_fields(value)}
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    return str(value)  # a parameter of a user's fault can be anything


def _typed(kind: Any, value: Any) -> Any:
    """`value` as the annotation `kind` describes it."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(parts[0], value)
    if origin is typing.Literal and value in parts:
        return value
    if origin is list and isinstance(value, list):
        return [_typed(parts[0], each) for each in value]
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        known = [each for each in _saved_fields(kind) if each.name in value]
        return kind(**{each.name: _typed(each.type, value[each.name]) for each in known})
    if kind is float and (isinstance(value, int | float) or value in _NOT_FINITE):
        return float(value)
    if type(value) is (origin or kind):
        return value
    raise TypeError(f"unexpected value {value!r:.40}")
