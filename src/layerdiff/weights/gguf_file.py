"""The metadata and the index of a GGUF file. `gguf.GGUFReader` takes seconds over a vocabulary; this takes 20 ms."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from layerdiff.errors import InputError
from layerdiff.weights.tensor import StoredTensor

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_PLAIN = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I32": "int32"}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 0

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self.data, self.position)
        self.position += count * struct.calcsize(code)
        return values

    def strings(self, count: int) -> list[str]:
        data, position, strings = self.data, self.position, []
        for _ in range(count):
            start = position + 8
            position = start + _LENGTH.unpack_from(data, position)[0]
            if position > len(data):
                raise ValueError("a string runs past the end")
            strings.append(data[start:position].decode(errors="replace"))
        self.position = position
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self.values(self.numbers("I", 1)[0], self.numbers("Q", 1)[0]) for _ in range(count)]
        return list(self.numbers(_SCALARS[kind], count))


def read_gguf(path: Path) -> GgufFile:
    """A GGUF file or, given any shard of a split one, all of it."""
    shard = _SHARD.fullmatch(path.name)
    if not shard:
        whole = _read_one(path)
        if whole.metadata.get("split.count", 1) > 1:
            raise InputError(f"{path} is one shard of a split file. Name the shards NAME-00001-of-0000N.gguf.")
        return whole
    parts = []
    for number in range(1, max(int(shard[2]), 1) + 1):
        part = path.with_name(f"{shard[1]}-{number:05}-of-{shard[2]}.gguf")
        if not part.is_file():
            raise InputError(f"The shard {part} is missing. Put all {int(shard[2])} shards in one folder.")
        parts.append(_read_one(part))
    return GgufFile(parts[0].metadata, {name: each for part in parts for name, each in part.tensors.items()})


def _read_one(path: Path) -> GgufFile:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file. Pass a .gguf file, a model folder or a Hugging Face id.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(_Cursor(data), path)
            except (struct.error, ValueError, KeyError, TypeError, ArithmeticError, RecursionError) as error:
                raise InputError(
                    f"{path} is cut short or has a damaged GGUF header ({error}). Copy or download it again."
                ) from None


def _parse(cursor: _Cursor, path: Path) -> GgufFile:
    _, version = cursor.numbers("I", 2)
    if version not in (2, 3):
        raise InputError(f"{path} has GGUF version {version}. Convert it to little-endian version 3.")
    tensor_count, key_count = cursor.numbers("Q", 2)
    metadata = {}
    for _ in range(key_count):
        (key,) = cursor.strings(1)
        (metadata[key],) = cursor.values(cursor.numbers("I", 1)[0], 1)
    entries = []
    for _ in range(tensor_count):
        (name,) = cursor.strings(1)
        shape = cursor.numbers("Q", cursor.numbers("I", 1)[0])[::-1]
        entries.append((name, shape, gguf.GGMLQuantizationType(cursor.numbers("I", 1)[0]), cursor.numbers("Q", 1)[0]))
    start = cursor.position + -cursor.position % metadata.get("general.alignment", 32)
    tensors = {}
    for name, shape, kind, offset in entries:
        block, block_size = gguf.GGML_QUANT_SIZES[kind]
        if not shape or shape[-1] % block:
            raise ValueError(f"the shape of {name!r} does not fit its type")
        size = math.prod(shape) // block * block_size
        tensors[name] = StoredTensor(name, _PLAIN.get(kind.name, kind.name), shape, path, start + offset, size, block)
        tensors[name].check_bounds(len(cursor.data))
    return GgufFile(metadata, tensors)
