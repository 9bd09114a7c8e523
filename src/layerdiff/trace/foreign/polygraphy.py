"""The JSON file that Polygraphy's `--save-outputs` writes."""

import base64
import io
from pathlib import Path
from typing import Any

from layerdiff import limits
from layerdiff.trace.foreign.runs import choose_run
from layerdiff.trace.npy import read_header, read_values
from layerdiff.trace.trace import Record, Trace
from layerdiff.untrusted import parse_json, parsing, read_whole


def read_polygraphy(path: Path, origin: str, run: str | None) -> Trace:
    with parsing(path, "a file of Polygraphy's outputs", "Save the outputs again."):
        runs = dict(parse_json(read_whole(path, limits.JSON_TRACE_BYTES), path)["lst"])
        iterations = choose_run(runs, run, origin)
        records = [_record(name, value["values"]) for name, value in iterations[0]["outputs"].items()]
    gaps = [f"Polygraphy's {len(iterations) - 1} later iterations."] if len(iterations) > 1 else []
    return Trace(origin, records, gaps=gaps)


def _record(name: str, encoded: dict[str, Any]) -> Record:
    data = base64.b64decode(encoded["array"])
    header = read_header(io.BytesIO(data), len(data))
    if header.type is None:
        raise ValueError(f"{name} is text")
    return Record.holding(name, read_values(io.BytesIO(data), header), type=header.type)
