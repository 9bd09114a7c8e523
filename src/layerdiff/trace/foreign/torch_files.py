"""PyTorch's `.pt` files, and those of SGLang's dumper. They are loaded with `weights_only`, which runs no code."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.trace.archives import read_mapping
from layerdiff.trace.trace import Record, Trace

SUFFIXES = (".pt", ".pth")
_SAFE_SINCE = (2, 6)  # before, weights_only could be made to run code


def read_torch_file(path: Path) -> list[Record]:
    """A lone tensor is named after the file; those in dictionaries and lists after their keys."""
    try:
        import torch
    except ImportError:
        raise InputError(f"Reading {path} needs PyTorch. Install layerdiff[torch], or save it as .npz.") from None
    if tuple(map(int, torch.__version__.split(".")[:2])) < _SAFE_SINCE:
        raise InputError(f"PyTorch {torch.__version__} cannot load {path} safely. Upgrade it to 2.6 or later.")

    def tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.Tensor):
            yield name or path.stem, value
        elif isinstance(value, Mapping):
            for key, each in value.items():
                yield from tensors(f"{name}.{key}" if name else str(key), each)
        elif isinstance(value, list | tuple):
            for index, each in enumerate(value):
                yield from tensors(f"{name or path.stem}.{index}", each)

    with path.open("rb") as file:
        mappable = file.read(2) == b"PK"
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # the unpickler raises anything at all on damaged bytes
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled "
            f"({type(error).__name__}). Save a dictionary of plain tensors."
        ) from None
    if isinstance(content, Mapping) and content.keys() == {"value", "meta"}:
        content = content["value"]
    return read_mapping(dict(tensors("", content))).records


def sglang_fields(path: Path) -> dict[str, str]:
    """The `key=value` pairs of a dumper's file name. Empty for any other file."""
    fields = dict(part.partition("=")[::2] for part in path.stem.split("___"))
    numbered = all(fields.get(key, "0").isdecimal() for key in ("step", "rank", "dump_index"))
    return fields if numbered and fields.keys() >= {"name", "dump_index"} else {}


def read_sglang(paths: list[Path], origin: str) -> Trace:
    fields = {path: sglang_fields(path) for path in paths}
    ranks = sorted({int(each.get("rank", 0)) for each in fields.values()})
    steps = sorted({int(each.get("step", 0)) for each in fields.values()})
    records = []
    for path in sorted(paths, key=lambda path: (int(fields[path].get("step", 0)), int(fields[path]["dump_index"]))):
        if int(fields[path].get("rank", 0)) == ranks[0]:
            name, call = fields[path]["name"], steps.index(int(fields[path].get("step", 0)))
            for record in read_torch_file(path):
                records.append(replace(record, name=record.name.replace(path.stem, name), call=call))
    gaps = [f"The files of all ranks but {ranks[0]}."] if len(ranks) > 1 else []
    return Trace(origin, records, metadata={"engine": "torch_modules"}, gaps=gaps)
