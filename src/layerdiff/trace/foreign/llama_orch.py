"""llama-orch's checkpoint logger and shaped `.bin` files."""

import json
import math
import re
import struct
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from layerdiff.errors import InputError
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.trace import Record, Trace

MANIFEST = ".manifest.json"
_TOKEN_SUFFIX = re.compile(r"(.+)_tok([0-9]{1,9})")
_IDS = "embedding_input_ids"
_LARGEST_RANK = 8


def read_manifest(path: Path) -> Trace:
    records, missing = [], []
    try:
        for entry in json.loads(path.read_bytes())["checkpoints"]:
            # The path is relative to the writer's working folder, and may be a Windows one.
            file = path.parent / PureWindowsPath(entry["file"]).name
            if entry.get("dtype", "float32") != "float32" or int(entry["count"]) < 0:
                raise ValueError(f"{entry['name']} is not float32 values")
            values = FileValues(file, 0, "float32", (int(entry["count"]),))
            if file.is_file() and file.stat().st_size >= values.end:
                records.append(Record(f"{entry['name']}_tok{int(entry['token_idx'])}", "float32", values.shape, values))
            else:
                missing.append(file.name)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is cut short or is not a checkpoint manifest ({error!r}). Write it again.") from None
    if not records:
        raise InputError(f"None of the files that {path} lists lies whole beside it. Copy its .f32 files there.")
    gaps = [f"{len(missing)} files that are missing or cut short, first {missing[0]}."] if missing else []
    return Trace(str(path), records, gaps=gaps)


def split_token_suffixes(trace: Trace) -> Trace:
    """Turn the N of `NAME_tokN` into a forward call where the ids were logged for each N, or else a position."""
    matches = [_TOKEN_SUFFIX.fullmatch(record.name) for record in trace.records]
    numbered = [(match[1], int(match[2]), each) for match, each in zip(matches, trace.records, strict=True) if match]
    if 2 * len(numbered) <= len(matches):
        return trace
    ids = {number: _ids(record, trace) for name, number, record in numbered if name == _IDS}
    numbers = sorted(ids)
    starts = np.cumsum([0, *(len(ids[number]) for number in numbers)]).tolist()[:-1]
    whole = numbers in (starts, list(range(len(numbers))))
    by_call = whole and all(number in ids for _, number, _ in numbered)
    records = [
        replace(record, name=name, call=numbers.index(number))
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
        sizes = file.read(8 * min(rank, _LARGEST_RANK))
    if len(sizes) == 8 * rank:
        shape = struct.unpack(f"<{rank}Q", sizes)
        values = FileValues(path, 4 + 8 * rank, "float32", shape)
        if math.prod(shape) and values.end == path.stat().st_size:
            return [Record(path.stem, "float32", shape, values, attributes={"sizes_in_either_order": True})]
    raise InputError(
        f"{path} is cut short, or is not a shaped .bin file (int32 rank, int64 sizes, float32 data). "
        f"Save it as .npy or, if it holds llama-debug's logits, put {path.stem}-tokens.bin beside it."
    )
