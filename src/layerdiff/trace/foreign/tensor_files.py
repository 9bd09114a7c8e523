"""Files of one or a few tensors each, alone or in a folder."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from layerdiff.errors import InputError
from layerdiff.trace.archives import read_safetensors_trace
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.foreign import torch_files
from layerdiff.trace.foreign.llama_orch import read_shaped
from layerdiff.trace.node_names import natural_key
from layerdiff.trace.npy import read_npy
from layerdiff.trace.trace import Record, Trace
from layerdiff.untrusted import companion
from layerdiff.weights.tensor import plain_size

_RAW_TYPES = {".f32": "float32", ".f16": "float16", ".bf16": "bfloat16", ".i32": "int32"}


def _read_safetensors(path: Path) -> list[Record]:
    """transformers' debugger puts each tensor in a file of its own, under the key `data`."""
    records = read_safetensors_trace(path).records
    return [replace(each, name=path.stem) if each.name == "data" else each for each in records]


def _read_raw(path: Path) -> list[Record]:
    """What `fwrite` leaves. Only the suffix can tell the type."""
    type_name = _RAW_TYPES[path.suffix.lower()]
    count, rest = divmod(path.stat().st_size, plain_size(type_name, (1,)))
    if rest:
        raise InputError(f"{path} is cut short, or does not hold raw {type_name} values. Write it again.")
    return [Record(path.stem, type_name, (count,), FileValues(companion(path, path.name), 0, type_name, (count,)))]


READERS: dict[str, Callable[[Path], list[Record]]] = {
    ".npy": read_npy,
    ".bin": read_shaped,
    ".safetensors": _read_safetensors,
    **dict.fromkeys(_RAW_TYPES, _read_raw),
    **dict.fromkeys(torch_files.SUFFIXES, torch_files.read_torch_file),
}


def read_tensor_files(paths: list[Path], origin: str) -> Trace:
    if dumped := [path for path in paths if torch_files.sglang_fields(path)]:
        return torch_files.read_sglang(dumped, origin)
    # A tensor that was saved in two formats counts once.
    by_stem = {path.stem: path for path in sorted(paths, key=lambda path: (natural_key(path.stem), path.suffix))}
    records = [record for path in by_stem.values() for record in READERS[path.suffix.lower()](path)]
    return Trace(origin, records, ordered=len(by_stem) == 1)
