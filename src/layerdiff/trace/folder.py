"""Reads layerdiff's own trace format: a folder with `index.jsonl` and `data.bin`. See docs/traces.md."""

import json
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.numerics.formats import STORAGE
from layerdiff.trace.trace import Record, Trace
from layerdiff.weights.tensor import StoredTensor, plain_size

FORMAT = "layerdiff-trace"
VERSION = 1
INDEX = "index.jsonl"
DATA = "data.bin"

_KNOWN_KEYS = {"name", "type", "shape", "offset", "call", "positions", "sequence", "step"}


def is_trace_folder(path: Path) -> bool:
    if not (path / INDEX).is_file():
        return False
    with (path / INDEX).open("rb") as index:
        return FORMAT.encode() in index.readline(4096)


def read_folder(folder: Path) -> Trace:
    data_size = (folder / DATA).stat().st_size if (folder / DATA).exists() else 0
    lines = (folder / INDEX).read_bytes().split(b"\n")
    records, calls, metadata, damage = [], {}, {}, ""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            if number == 1 and entry["version"] != VERSION:
                raise InputError(f"{folder} has trace version {entry['version']}. Upgrade layerdiff to read it.")
            if "name" in entry:
                tensor = _tensor(entry, folder)
                if tensor.offset + tensor.size > data_size:
                    damage = f"{DATA} ends before {tensor.name!r}"
                    break
                records.append(_record(entry, tensor))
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
    return Trace(str(folder), records, [calls[call] for call in sorted(calls)], metadata, damage)


def _tensor(entry: dict[str, Any], folder: Path) -> StoredTensor:
    shape, offset = tuple(map(int, entry["shape"])), int(entry["offset"])
    if entry["type"] not in STORAGE or min((offset, *shape)) < 0:
        raise ValueError("unknown type, or a negative size")
    return StoredTensor(
        str(entry["name"]), entry["type"], shape, folder / DATA, offset, plain_size(entry["type"], shape)
    )


def _record(entry: dict[str, Any], tensor: StoredTensor) -> Record:
    return Record(
        tensor.name,
        tensor.type,
        tensor.shape,
        tensor.read,
        call=int(entry["call"]) if "call" in entry else None,
        positions=tuple(map(int, entry["positions"])) if "positions" in entry else None,
        sequence=int(entry.get("sequence", 0)),
        step=float(entry.get("step", 0)),
        attributes={key: value for key, value in entry.items() if key not in _KNOWN_KEYS},
    )
