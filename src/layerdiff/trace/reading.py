"""Opens a trace with the reader that fits it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.trace.archives import read_mapping, read_npz, read_safetensors_trace
from layerdiff.trace.folder import INDEX, is_trace_folder, read_folder
from layerdiff.trace.trace import Trace

TraceSource = str | os.PathLike[str] | Mapping[str, Any] | Trace


def read_trace(source: TraceSource) -> Trace:
    """Open a path, or named arrays. No values are read yet."""
    if isinstance(source, Trace):
        return source
    if isinstance(source, Mapping):
        return read_mapping(source)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"The trace {path} does not exist. Check the path.")
    if path.name == INDEX:
        path = path.parent
    if is_trace_folder(path):
        return read_folder(path)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(b"PK") or path.suffix == ".npz":
            return read_npz(path)
        if start.endswith(b"{") or path.suffix == ".safetensors":
            return read_safetensors_trace(path)
    raise InputError(f"{path} is not a trace. Pass a trace folder, an .npz file or a .safetensors file.")
