"""PyTorch's `.pt` files, and those of SGLang's dumper. They are loaded with `weights_only`, which runs no code."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.trace.archives import read_mapping
from layerdiff.trace.ranks import with_rank
from layerdiff.trace.trace import Record, Trace
from layerdiff.untrusted import check_expansion, open_zip, parsing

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

    walked: set[int] = set()

    def tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.Tensor):
            yield name or path.stem, value
        # A pickle can hold one list many times over, or inside itself.
        elif isinstance(value, Mapping | list | tuple) and id(value) not in walked:
            walked.add(id(value))
            stem = name if isinstance(value, Mapping) else name or path.stem
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from tensors(f"{stem}.{key}" if stem else str(key), each)

    with parsing(path, "a PyTorch file of plain tensors", "Save a dictionary of tensors."):
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        if zipped:
            open_zip(path).close()
        try:
            with warnings.catch_warnings(action="ignore"):  # about damage, which gets its own message
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError:  # PyTorch's own message suggests loading it unsafely
            raise ValueError("objects other than tensors are never unpickled") from None
        if isinstance(content, Mapping) and content.keys() == {"value", "meta"}:
            content = content["value"]
        named = dict(tensors("", content))
        check_expansion(path, [(each.untyped_storage().nbytes(), each.nbytes) for each in named.values()])
        return read_mapping(named).records


def sglang_fields(path: Path) -> dict[str, str]:
    """The `key=value` pairs of a dumper's file name. Empty for any other file."""
    fields = dict(part.partition("=")[::2] for part in path.stem.split("___"))
    numbered = all(fields.get(key, "0").isdecimal() for key in ("step", "rank", "dump_index"))
    return fields if numbered and fields.keys() >= {"name", "dump_index"} else {}


def read_sglang(paths: list[Path], origin: str) -> Trace:
    fields = {path: sglang_fields(path) for path in paths}
    steps = sorted({int(each.get("step", 0)) for each in fields.values()})
    records = []
    for path in sorted(paths, key=lambda path: (int(fields[path].get("step", 0)), int(fields[path]["dump_index"]))):
        name, call = fields[path]["name"], steps.index(int(fields[path].get("step", 0)))
        for record in read_torch_file(path):
            named = replace(record, name=record.name.replace(path.stem, name), call=call)
            records.append(with_rank(named, int(fields[path].get("rank", 0))))
    return Trace(origin, records, metadata={"engine": "torch_modules"})
