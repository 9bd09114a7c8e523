"""Write a trace in another format."""

import os
from pathlib import Path

from layerdiff.drafts import drafted
from layerdiff.errors import InputError
from layerdiff.trace.reading import TraceSource, read_trace
from layerdiff.trace.renaming import Names, rename
from layerdiff.trace.writing import write_folder, write_npz, write_safetensors
from layerdiff.untrusted import user_path

_WRITERS = {".npz": write_npz, ".safetensors": write_safetensors, ".trace": write_folder, "": write_folder}


def convert(source: TraceSource, destination: str | os.PathLike[str], *, names: Names = None) -> Path:
    """Write `source` as an `.npz` file, a `.safetensors` file or a trace folder. Nothing is ever overwritten."""
    path = user_path(destination)
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot write {path.suffix} files. End the name with .npz, .safetensors or .trace.")
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} exists, and convert overwrites nothing. Remove it, or choose another name.")
    (trace,) = rename([read_trace(source)], names)
    with drafted(path) as draft:
        _WRITERS[path.suffix.lower()](trace, draft)
    return path
