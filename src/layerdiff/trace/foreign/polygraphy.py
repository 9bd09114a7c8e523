"""The JSON file that Polygraphy's `--save-outputs` writes."""

import base64
import io
import json
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.trace.foreign.runs import choose_run
from layerdiff.trace.npy import NPY_DAMAGE, read_header, read_values
from layerdiff.trace.trace import Record, Trace


def read_polygraphy(path: Path, origin: str, run: str | None) -> Trace:
    try:
        iterations = choose_run(dict(json.loads(path.read_bytes())["lst"]), run, origin)
        records = [_record(name, value["values"]) for name, value in iterations[0]["outputs"].items()]
    except (*NPY_DAMAGE, LookupError, TypeError, AttributeError, StopIteration) as error:
        raise InputError(
            f"{path} is cut short or is not a file of Polygraphy's outputs ({error!r:.80}). Save the outputs again."
        ) from None
    gaps = [f"Polygraphy's {len(iterations) - 1} later iterations."] if len(iterations) > 1 else []
    return Trace(origin, records, gaps=gaps)


def _record(name: str, encoded: dict[str, Any]) -> Record:
    data = base64.b64decode(encoded["array"])
    type_name = read_header(io.BytesIO(data)).type
    if type_name is None:
        raise ValueError(f"{name} is text")
    return Record.holding(name, read_values(io.BytesIO(data), type_name), type=type_name)
