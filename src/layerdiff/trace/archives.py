"""Reads traces that are named arrays: `.npz` and `.safetensors` files, and mappings in memory."""

import json
import struct
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from layerdiff.numerics.formats import Array, widen
from layerdiff.trace.arrays import to_stored
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.folder import from_entry
from layerdiff.trace.npy import NpyHeader, read_header, read_values
from layerdiff.trace.trace import Record, Trace
from layerdiff.untrusted import check_disjoint, open_zip, parse_json, parsing
from layerdiff.weights.safetensors_file import read_safetensors

DESCRIPTION = "layerdiff"
"""The member, or the key of the metadata, under which `convert` keeps what named arrays cannot say."""

_NPZ = "an .npz file of plain arrays"
_LOCAL_HEADER = struct.Struct("<26xHH")


def read_mapping(arrays: Mapping[str, Any]) -> Trace:
    records = []
    for name, array in arrays.items():
        stored, type_name = to_stored(array)
        records.append(Record(name, type_name, stored.shape, partial(widen, stored, type_name)))
    return Trace("the arrays", records)


def read_safetensors_trace(path: Path) -> Trace:
    records = [
        Record(each.name, each.type, each.shape, FileValues(path, each.offset, each.type, each.shape))
        for each in read_safetensors(path).values()
    ]
    with path.open("rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__")
    description = metadata.get(DESCRIPTION) if isinstance(metadata, dict) else None
    # The library sorts tensors by type and name.
    return _described(Trace(str(path), records, ordered=False), description and description.encode())


def read_npz(path: Path) -> Trace:
    def load(member: zipfile.ZipInfo, header: NpyHeader) -> Array:
        with parsing(path, _NPZ), archive.open(member) as file:
            return read_values(file, header)

    records, description = [], None
    with parsing(path, _NPZ), path.open("rb") as raw:
        archive = open_zip(path)
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                header = read_header(file, member.file_size)
                if header.type is None:
                    description = file.read() if name == DESCRIPTION else description
                    continue
            reader: Callable[[], Array] = partial(load, member, header)
            if header.plain and member.compress_type == zipfile.ZIP_STORED:
                raw.seek(member.header_offset)
                start = sum(_LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))) + raw.tell()
                reader = FileValues(path, start + header.size, header.type, header.shape, reader)
            records.append(Record(name, header.type, header.shape, reader))
    return _described(Trace(str(path), records), description)


def _described(trace: Trace, description: bytes | None) -> Trace:
    """The trace that `convert` was given, from the arrays that it wrote."""

    def part(whole: Record, entry: dict[str, Any]) -> Record:
        record = from_entry(entry, whole.load)
        start, stop = int(entry["offset"]), int(entry["offset"]) + record.size
        if not 0 <= start <= stop <= whole.size:
            raise ValueError(f"{record.name} lies outside its array")
        if ("float" in record.type) != ("float" in whole.type):
            raise ValueError(f"{record.name} is not of type {record.type}")
        if record.shape == whole.shape:
            return record
        return replace(record, load=lambda: whole.ranges()(start, stop).reshape(record.shape))

    if description is None:
        return trace
    arrays = {record.name: record for record in trace.records}
    advice = f"Convert it again, or save it without its `{DESCRIPTION}` entry."
    with parsing(trace.origin, "what `layerdiff convert` wrote", advice):
        content = parse_json(description, trace.origin)
        records = [part(arrays[key], entry) for key, entry in content.pop("records")]
        check_disjoint((each.size for each in records), sum(each.size for each in trace.records))
        return Trace(trace.origin, records, **content)
