"""Reads layerdiff's own trace format: a folder with `index.jsonl` and `data.bin`. See docs/traces.md."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.numerics.formats import STORAGE, Array
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.trace import Record, Trace

FORMAT = "layerdiff-trace"
VERSION = 1
INDEX = "index.jsonl"
DATA = "data.bin"

_KNOWN_KEYS = {"name", "type", "shape", "offset", "call", "positions", "sequence", "step", "declared_type"}


def is_trace_folder(path: Path) -> bool:
    if not (path / INDEX).is_file():
        return False
    with (path / INDEX).open("rb") as index:
        return FORMAT.encode() in index.readline(4096)


def read_folder(folder: Path) -> Trace:
    data = folder / DATA
    data_size = data.stat().st_size if data.exists() else 0
    lines = (folder / INDEX).read_bytes().split(b"\n")
    records, calls, metadata, gaps, damage = [], {}, {}, [], ""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            if number == 1 and entry["version"] != VERSION:
                raise InputError(f"{folder} has trace version {entry['version']}. Upgrade layerdiff to read it.")
            if "name" in entry:
                values = FileValues(data, int(entry["offset"]), entry["type"], tuple(map(int, entry["shape"])))
                if entry["type"] not in STORAGE or min((values.offset, *values.shape)) < 0:
                    raise ValueError("unknown type, or a negative size")
                if values.end > data_size:
                    damage = f"{DATA} ends before {entry['name']!r}"
                    break
                records.append(from_entry(entry, values))
            elif "stopped" in entry:
                damage = f"the recorder stopped ({entry['stopped']})"
            elif "gap" in entry:
                gaps.append(str(entry["gap"]))
            elif "tokens" in entry:
                calls[int(entry["call"])] = [int(token) for token in entry["tokens"]]
            else:
                metadata.update(entry.get("metadata", {}))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            # Only the last line can lack its line break, and then the writer was stopped in the middle of it.
            if number < len(lines):
                raise InputError(
                    f"Line {number} of {folder / INDEX} is damaged ({error!r}). Record the trace again."
                ) from None
            damage = f"the last line of {INDEX} is incomplete"
    if sorted(calls) != list(range(len(calls))):
        raise InputError(f"{folder / INDEX} does not number its calls 0, 1, 2 and so on. Correct the writer.")
    ordered = bool(metadata.pop("ordered", True))
    return Trace(str(folder), records, [calls[call] for call in sorted(calls)], metadata, damage, gaps, ordered)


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
        entry["declared_type"] if entry.get("declared_type") in STORAGE else entry["type"],
        tuple(map(int, entry["shape"])),
        load,
        call=int(entry["call"]) if "call" in entry else None,
        positions=tuple(map(int, entry["positions"])) if "positions" in entry else None,
        sequence=int(entry.get("sequence", 0)),
        step=float(entry.get("step", 0)),
        attributes={key: value for key, value in entry.items() if key not in _KNOWN_KEYS},
    )
