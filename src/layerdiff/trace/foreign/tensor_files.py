"""Files of one or a few tensors each, alone or in a folder."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from layerdiff.trace.archives import read_safetensors_trace
from layerdiff.trace.foreign import torch_files
from layerdiff.trace.foreign.llama_orch import read_shaped
from layerdiff.trace.node_names import natural_key
from layerdiff.trace.npy import read_npy
from layerdiff.trace.trace import Record, Trace


def _read_safetensors(path: Path) -> list[Record]:
    """transformers' debugger puts each tensor in a file of its own, under the key `data`."""
    records = read_safetensors_trace(path).records
    return [replace(each, name=path.stem) if each.name == "data" else each for each in records]


READERS: dict[str, Callable[[Path], list[Record]]] = {
    ".npy": read_npy,
    ".bin": read_shaped,
    ".safetensors": _read_safetensors,
    **dict.fromkeys(torch_files.SUFFIXES, torch_files.read_torch_file),
}


def read_tensor_files(paths: list[Path], origin: str) -> Trace:
    if dumped := [path for path in paths if torch_files.sglang_fields(path)]:
        return torch_files.read_sglang(dumped, origin)
    # A tensor that was saved in two formats counts once.
    by_stem = {path.stem: path for path in sorted(paths, key=lambda path: (natural_key(path.stem), path.suffix))}
    records = [record for path in by_stem.values() for record in READERS[path.suffix.lower()](path)]
    return Trace(origin, records, ordered=len(by_stem) == 1)
