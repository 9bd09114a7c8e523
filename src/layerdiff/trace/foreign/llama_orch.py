"""llama-orch's checkpoint logger and shaped `.bin` files."""

import math
import re
import struct
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.trace import Record, Trace
from layerdiff.untrusted import companion, parse_json, parsing, read_whole, whole_numbers

MANIFEST = ".manifest.json"
_TOKEN_SUFFIX = re.compile(r"(.+)_tok([0-9]{1,9})")
_IDS = "embedding_input_ids"


def read_manifest(path: Path) -> Trace:
    records, missing, seen = [], [], set()
    with parsing(path, "a checkpoint manifest"):
        for entry in parse_json(read_whole(path), path)["checkpoints"]:
            file = _listed_file(path, entry["file"])
            count, token = whole_numbers([entry["count"], entry["token_idx"]])
            if entry.get("dtype", "float32") != "float32" or count < 0:
                raise ValueError(f"{entry['name']} is not float32 values")
            values = FileValues(file, 0, "float32", (count,))
            if not file.is_file() or file.stat().st_size < values.end:
                missing.append(file.name)
            elif file not in seen:  # a checkpoint that was logged again overwrote its file
                seen.add(file)
                records.append(Record(f"{entry['name']}_tok{token}", "float32", values.shape, values))
    if not records:
        raise InputError(f"None of the files that {path} lists lies whole beside it. Copy its .f32 files there.")
    gaps = [f"{len(missing)} files that are missing or cut short, first {missing[0]}."] if missing else []
    return Trace(str(path), records, gaps=gaps)


def _listed_file(manifest: Path, listed: str) -> Path:
    """The path is the writer's, and may be a Windows one. Only its last part is ever followed."""
    written = PureWindowsPath(listed)
    file = companion(manifest, written.name)
    if (written.anchor or ".." in written.parts) and not file.is_file():
        raise InputError(f"{manifest} lists {listed!r:.200}, which is outside its folder. Copy that file beside it.")
    return file


def split_token_suffixes(trace: Trace) -> Trace:
    """Turn the N of `NAME_tokN` into a forward call where the ids were logged for each N, or else a position."""
    matches = [_TOKEN_SUFFIX.fullmatch(record.name) for record in trace.records]
    numbered = [(match[1], int(match[2]), each) for match, each in zip(matches, trace.records, strict=True) if match]
    if 2 * len(numbered) <= len(matches):
        return trace
    limits.TOKENS.check(sum(record.size for name, _, record in numbered if name == _IDS), trace.origin)
    ids = {number: _ids(record, trace) for name, number, record in numbered if name == _IDS}
    numbers = sorted(ids)
    starts = np.cumsum([0, *(len(ids[number]) for number in numbers)]).tolist()[:-1]
    whole = numbers in (starts, list(range(len(numbers))))
    by_call = whole and all(number in ids for _, number, _ in numbered)
    records = [
        replace(record, name=name, call=bisect_left(numbers, number))
        if by_call
        else replace(record, name=name, positions=(number,))
        for name, number, record in sorted(numbered, key=lambda each: each[1])
        if name != _IDS
    ]
    records += [record for match, record in zip(matches, trace.records, strict=True) if not match]
    calls = [ids[number] for number in numbers] if whole else []
    return replace(trace, records=records, calls=calls, metadata={"engine": "llama_orch"})


def _ids(record: Record, trace: Trace) -> list[int]:
    values = record.load().reshape(-1)
    if not (np.abs(values) < 2**31).all() or (values != np.rint(values)).any():
        raise InputError(f"{trace.origin}: {record.name} holds values that are not ids. Convert them to floats to log.")
    return [int(value) for value in values]


def read_shaped(path: Path) -> list[Record]:
    """The format has no magic, so the sizes must account for the whole file. They may be in either order."""
    with path.open("rb") as file:
        rank = int.from_bytes(file.read(4), "little")
        sizes = file.read(8 * min(rank, limits.AXES.most))
    if len(sizes) == 8 * rank:
        shape = struct.unpack(f"<{rank}Q", sizes)
        values = FileValues(path, 4 + 8 * rank, "float32", shape)
        if math.prod(shape) and values.end == path.stat().st_size:
            return [Record(path.stem, "float32", shape, values, attributes={"sizes_in_either_order": True})]
    raise InputError(
        f"{path} is cut short, or is not a shaped .bin file (int32 rank, int64 sizes, float32 data). "
        "Raw values are read from files named .f32, .f16, .bf16 or .i32. "
        f"If it holds llama-debug's logits, put {path.stem}-tokens.bin beside it."
    )
