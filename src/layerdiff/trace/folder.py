"""Reads layerdiff's own trace format: a folder with `index.jsonl` and `data.bin`. See docs/traces.md."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.numerics.formats import STORAGE, Array
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.trace import Record, Trace
from layerdiff.untrusted import (
    check_disjoint,
    check_shape,
    companion,
    parse_json,
    parsing,
    read_whole,
    split_lines,
    whole_numbers,
)

FORMAT = "layerdiff-trace"
VERSION = 1
INDEX = "index.jsonl"
DATA = "data.bin"

_LARGEST_HOLE = 1 << 16  # writers may align their tensors
_KNOWN_KEYS = {"name", "type", "shape", "offset", "call", "positions", "sequence", "step", "declared_type"}


def is_trace_folder(path: Path) -> bool:
    if not (path / INDEX).is_file():
        return False
    with (path / INDEX).open("rb") as index:
        return FORMAT.encode() in index.readline(4096)


def read_folder(folder: Path) -> Trace:
    data = companion(folder / INDEX, DATA)
    data_size = data.stat().st_size if data.is_file() else 0
    lines = split_lines(read_whole(folder / INDEX, limits.JSON_TRACE_BYTES), folder / INDEX)
    records: list[Record] = []
    calls, metadata, gaps, damage, stored = {}, {}, [], "", 0
    # Only the last line can lack its line break, and then the writer may have been stopped in the middle of it.
    if lines[-1].strip() and not _is_json(lines[-1]):
        lines[-1], damage = b"", f"the last line of {INDEX} is incomplete"
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        origin = f"Line {number} of {folder}{os.sep}{INDEX}"
        with parsing(origin, "an entry of a trace", "Record the trace again."):
            entry = {**parse_json(line, origin)}
            if number == 1 and entry["version"] != VERSION:
                raise InputError(f"{folder} has trace version {entry['version']!r}, not {VERSION}. Upgrade layerdiff.")
            if "name" in entry or "shape" in entry:
                values = _values(entry, data, origin)
                if values.end > data_size:
                    # A copy that was cut short has no hole before the first tensor that it lost.
                    if not records or values.offset > max(data_size, stored) + _LARGEST_HOLE:
                        raise ValueError(f"{entry['name']!r} ends at byte {values.end:,}, and {DATA} at {data_size:,}")
                    damage = f"{DATA} ends before {entry['name']!r}"
                    break
                stored += values.end - values.offset
                check_disjoint([stored], data_size)
                records.append(from_entry(entry, values))
            elif "stopped" in entry:
                damage = f"the recorder stopped ({entry['stopped']})"
            elif "gap" in entry:
                gaps.append(str(entry["gap"]))
            elif "tokens" in entry:
                if entry["call"] in calls:
                    raise ValueError(f"call {entry['call']} comes twice, as if two runs had written here")
                calls[int(entry["call"])] = list(whole_numbers(entry["tokens"]))
            else:
                metadata.update(entry.get("metadata", {}))
    if sorted(calls) != list(range(len(calls))):
        raise InputError(f"{folder / INDEX} does not number its calls 0, 1, 2 and so on. Correct the writer.")
    ordered = bool(metadata.pop("ordered", True))
    return Trace(str(folder), records, [calls[call] for call in sorted(calls)], metadata, damage, gaps, ordered)


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _values(entry: dict[str, Any], data: Path, origin: str) -> FileValues:
    (offset,), shape = whole_numbers([entry["offset"]]), whole_numbers(entry["shape"])
    check_shape(shape, entry["name"], origin)
    if offset < 0 or entry["type"] not in STORAGE:
        raise ValueError(f"the offset is {offset} and the type {entry['type']!r}")
    return FileValues(data, offset, entry["type"], shape)


def to_entry(record: Record) -> dict[str, Any]:
    """A record's line of the index, but for its offset."""
    optional = {"call": record.call, "positions": record.positions, "sequence": record.sequence or None}
    entry = {**record.attributes, "name": record.name, "type": record.type, "shape": record.shape}
    return entry | {
        key: value for key, value in (optional | {"step": record.step or None}).items() if value is not None
    }


def from_entry(entry: dict[str, Any], load: Callable[[], Array]) -> Record:
    return Record(
        str(entry["name"]),
        entry.get("declared_type", entry["type"]) if entry["type"] == "float32" else entry["type"],
        whole_numbers(entry["shape"]),
        load,
        call=int(entry["call"]) if "call" in entry else None,
        positions=whole_numbers(entry["positions"]) if "positions" in entry else None,
        sequence=int(entry.get("sequence", 0)),
        step=float(entry.get("step", 0)),
        attributes={key: value for key, value in entry.items() if key not in _KNOWN_KEYS},
    )
