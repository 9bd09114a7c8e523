"""Writes any trace as a trace folder, an `.npz` file or a `.safetensors` file, losing nothing."""

import json
import math
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from layerdiff.numerics.formats import STORAGE, Array
from layerdiff.trace.archives import DESCRIPTION
from layerdiff.trace.folder import DATA, FORMAT, INDEX, VERSION, to_entry
from layerdiff.trace.trace import Record, Trace
from layerdiff.weights.safetensors_file import TYPES

# What a zip file cannot hold in a name, or what would lead `unzip` out of its folder. The description keeps the name.
_UNFIT = re.compile(r"^/|\.\.(?=/)|[\\\x00\ud800-\udfff]")
_LONGEST_KEY = 1000
_SAFETENSORS_TYPES = {name: code for code, name in TYPES.items()}


@dataclass(frozen=True)
class _Member:
    """A named array: records of one name, end to end."""

    key: str
    type: str
    shape: tuple[int, ...]
    records: Sequence[Record]

    def write(self, file: IO[bytes]) -> None:
        for record in self.records:
            file.write(_stored(record, self.type).data)


def write_folder(trace: Trace, folder: Path) -> None:
    folder.mkdir()
    metadata = {**trace.metadata, **({} if trace.ordered else {"ordered": False})}
    entries: list[dict[str, Any]] = [{"format": FORMAT, "version": VERSION, "metadata": metadata}]
    entries += [{"call": call, "tokens": tokens} for call, tokens in enumerate(trace.calls)]
    with (folder / DATA).open("wb") as data:
        for record in trace.records:
            type_name = _stored_type(record)
            entries.append(to_entry(record) | {"type": type_name, "offset": data.tell()} | _declared(record, type_name))
            data.write(_stored(record, type_name).data)
    entries += [{"gap": gap} for gap in trace.gaps] + ([{"stopped": trace.damage}] if trace.damage else [])
    (folder / INDEX).write_text("".join(json.dumps(entry) + "\n" for entry in entries), encoding="utf-8")


def write_npz(trace: Trace, path: Path) -> None:
    members, description = _members(trace, {"bfloat16": "float32"})  # NumPy has no bfloat16
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            with archive.open(f"{member.key}.npy", "w", force_zip64=True) as file:
                header = {"descr": np.dtype(STORAGE[member.type]).str, "fortran_order": False, "shape": member.shape}
                np.lib.format.write_array_header_1_0(file, header)
                member.write(file)
        with archive.open(f"{DESCRIPTION}.npy", "w") as file:
            np.lib.format.write_array(file, np.array(description.encode()))


def write_safetensors(trace: Trace, path: Path) -> None:
    """One tensor at a time: the library wants them all in memory, and its NumPy side has no bfloat16."""
    members, description = _members(trace, {})
    header: dict[str, Any] = {"__metadata__": {DESCRIPTION: description}}
    # The widest types first keeps every tensor aligned.
    members.sort(key=lambda member: -np.dtype(STORAGE[member.type]).itemsize)
    stop = 0
    for member in members:
        start, stop = stop, stop + math.prod(member.shape) * np.dtype(STORAGE[member.type]).itemsize
        header[member.key] = {
            "dtype": _SAFETENSORS_TYPES[member.type],
            "shape": member.shape,
            "data_offsets": [start, stop],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for member in members:
            member.write(file)


def _members(trace: Trace, widened: dict[str, str]) -> tuple[list[_Member], str]:
    """The arrays, and what they cannot say, such as positions and printed digits, as JSON."""
    by_name: dict[str, list[Record]] = {}
    for record in trace.records:
        by_name.setdefault(record.name, []).append(record)
    members: list[_Member] = []
    taken = {DESCRIPTION, "__metadata__"}
    for name, records in by_name.items():
        joined = _joined_shape(records)
        for index, part in enumerate([records] if joined else [[record] for record in records]):
            type_name = widened.get(_stored_type(part[0]), _stored_type(part[0]))
            key = _UNFIT.sub("_", name[:_LONGEST_KEY])
            while key in taken or (key != name and key in by_name):
                key += f"#{index or len(members)}"
            taken.add(key)
            members.append(_Member(key, type_name, joined or part[0].shape, part))
    places: dict[int, tuple[str, int]] = {}
    for member in members:
        offsets = np.cumsum([0, *(record.size for record in member.records)]).tolist()
        places |= {id(record): (member.key, offset) for record, offset in zip(member.records, offsets, strict=False)}
    entries = [(places[id(each)][0], to_entry(each) | {"offset": places[id(each)][1]}) for each in trace.records]
    if trace.calls and "tokens" not in by_name:
        steps = np.repeat(np.arange(len(trace.calls)), list(map(len, trace.calls)))
        for name, values in (("tokens", np.concatenate(trace.calls)), ("steps", steps)):
            members.append(_Member(name, "int64", values.shape, [Record.holding(name, values)]))
    rest = {"calls": trace.calls, "metadata": trace.metadata, "damage": trace.damage, "gaps": trace.gaps}
    return members, json.dumps({"records": entries, "ordered": trace.ordered, **rest})


def _joined_shape(records: Sequence[Record]) -> tuple[int, ...] | None:
    """`[rows, width]` for the records of several calls, if they are rows of one table."""
    first = records[0]
    if len(records) == 1 or not first.size or first.name.endswith(("scores", "probs")):
        return None
    leading = 1 if len(first.shape) > 2 and all(record.shape[:1] == (1,) for record in records) else 0
    tails = {(_stored_type(each), each.shape[leading + 1 :] if len(each.shape) > 1 else each.shape) for each in records}
    tail = next(iter(tails))[1]
    return (sum(each.size for each in records) // math.prod(tail), *tail) if len(tails) == 1 else None


def _stored_type(record: Record) -> str:
    """Printed values do not lie on the grid of their declared type, and float64 is read as float32."""
    return "float32" if record.step or record.type == "float64" else record.type


def _declared(record: Record, type_name: str) -> dict[str, str]:
    return {"declared_type": record.type} if record.step and record.type != type_name else {}


def _stored(record: Record, type_name: str) -> Array:
    values = np.ascontiguousarray(record.load()).reshape(-1)
    if type_name == "bfloat16":
        values = values.view(np.uint32) >> 16
    return values.astype(STORAGE[type_name], copy=False)
