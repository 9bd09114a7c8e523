"""What holds for every trace, whichever reader made it, so that no later step needs to doubt it."""

from collections.abc import Callable, Mapping
from typing import Any

from layerdiff import limits
from layerdiff.numerics.formats import FLOAT32, STORAGE
from layerdiff.trace.node_names import INPUT_NAMES
from layerdiff.trace.trace import Record, Trace
from layerdiff.untrusted import check_shape

_STATISTICS = ("min", "max", "mean", "std", "rms", "sum")


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_index(value: Any) -> bool:
    return type(value) is int and abs(value) < 1 << 31


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= FLOAT32.largest


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(fits, value))


# The keys that layerdiff acts on. All others are only carried along.
_METADATA = dict.fromkeys(("engine", "precision"), lambda value: value is None or _is_text(value))
_ATTRIBUTES = {
    "cache_type": _is_text,
    "full_shape": _list_of(lambda size: _is_index(size) and size > 0),
    "op": _is_text,
    "rank": lambda rank: _is_index(rank) and rank >= 0,
    "scale": _is_number,
    "sources": _list_of(_is_text),
    "statistics": _list_of(_STATISTICS.__contains__),
}


def validate(trace: Trace) -> None:
    """Raises InputError past a limit, and ValueError for anything else that no writer should produce."""
    limits.RECORDS.check(len(trace.records), trace.origin)
    fields = {"calls": _list_of(_list_of(_is_index)), "damage": _is_text, "gaps": _list_of(_is_text)}
    _require(vars(trace), fields, "it")
    _require(trace.metadata, _METADATA, "its metadata")
    if not all(trace.calls):
        raise ValueError("a forward call has no tokens")
    limits.TOKENS.check(sum(map(len, trace.calls)), trace.origin)
    for name in INPUT_NAMES:
        limits.TOKENS.check(sum(record.size for record in trace.records if record.name == name), trace.origin)
    for record in trace.records:
        _validate_record(record, trace.origin)


def _validate_record(record: Record, origin: str) -> None:
    check_shape(record.shape, record.name, origin)
    _require(record.attributes, _ATTRIBUTES, repr(record.name))
    if record.type not in STORAGE:
        raise ValueError(f"{record.name!r} has the unknown type {record.type!r}")
    if not all(map(_is_index, (record.call or 0, record.sequence, *(record.positions or ())))):
        raise ValueError(f"{record.name!r} has an absurd call, sequence or position")
    if record.positions == () and record.size:
        raise ValueError(f"{record.name!r} has values, but an empty list of positions")
    if not 0 <= record.step <= FLOAT32.largest:
        raise ValueError(f"{record.name!r} has the step {record.step}")
    if "statistics" in record.attributes and record.shape != (len(record.attributes["statistics"]),):
        raise ValueError(f"{record.name!r} does not hold one value for each of its statistics")


def _require(values: Mapping[str, Any], rules: Mapping[str, Callable[[Any], bool]], owner: str) -> None:
    for key, value in values.items():
        if key in rules and not rules[key](value):
            raise ValueError(f"{owner} has {key} = {value!r:.60}")
