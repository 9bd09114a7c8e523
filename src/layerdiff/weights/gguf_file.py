"""The metadata and the index of a GGUF file. `gguf.GGUFReader` takes seconds over a vocabulary; this takes 20 ms."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.untrusted import check_disjoint, check_shape, parsing, whole_numbers
from layerdiff.weights.safetensors_file import TYPES
from layerdiff.weights.tensor import StoredTensor

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Cursor:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self.data = data
        self.position = 0
        self._path = path
        self._values = 0

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        self._allow(count)
        values = struct.unpack_from(f"<{count}{code}", self.data, self.position)
        self.position += count * struct.calcsize(code)
        return values

    def strings(self, count: int) -> list[str]:
        self._allow(count)
        data, position, strings = self.data, self.position, []
        end = len(data)
        for _ in range(count):
            start = position + 8
            position = start + _LENGTH.unpack_from(data, position)[0]
            if position > end:
                raise ValueError(f"a string of its header runs past byte {end:,}")
            strings.append(data[start:position].decode(errors="replace"))
        self.position = position
        return strings

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            limits.NESTING.check(depth + 1, self._path)
            limits.GGUF_ENTRIES.check(count, self._path)
            return [self.values(self.numbers("I", 1)[0], self.numbers("Q", 1)[0], depth + 1) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        return list(self.numbers(_SCALARS[kind], count))

    def _allow(self, count: int) -> None:
        """A damaged count can fit in a file of gigabytes, and its values would not fit in memory."""
        self._values += count
        limits.HEADER_VALUES.check(self._values, self._path)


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
    with parsing(path, "a GGUF file", "Copy or download it again."), path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError("it does not start with GGUF; a model is such a file, a folder or a Hugging Face id")
        size = path.stat().st_size
        # The header alone: the whole file may exceed a cap on the address space.
        with mmap.mmap(file.fileno(), min(size, limits.HEADER_BYTES.most), access=mmap.ACCESS_READ) as data:
            return _parse(_Cursor(data, path), path, size)


def _parse(cursor: _Cursor, path: Path, file_size: int) -> GgufFile:
    _, version = cursor.numbers("I", 2)
    if version not in (2, 3):
        raise InputError(f"{path} has GGUF version {version}. Convert it to little-endian version 3.")
    tensor_count, key_count = cursor.numbers("Q", 2)
    limits.GGUF_ENTRIES.check(max(tensor_count, key_count), path)
    metadata = {}
    for _ in range(key_count):
        (key,) = cursor.strings(1)
        (metadata[key],) = cursor.values(cursor.numbers("I", 1)[0], 1)
    entries = []
    for _ in range(tensor_count):
        (name,) = cursor.strings(1)
        shape = cursor.numbers("Q", cursor.numbers("I", 1)[0])[::-1]
        check_shape(shape, name, path)
        entries.append((name, shape, cursor.numbers("I", 1)[0], cursor.numbers("Q", 1)[0]))
    alignment, _ = whole_numbers([metadata.get("general.alignment", 32), metadata.get("split.count", 1)])
    if alignment < 1:
        raise ValueError(f"its alignment is {alignment}")
    start = cursor.position + -cursor.position % alignment
    tensors = {}
    for name, shape, code, offset in entries:
        if code not in gguf.GGML_QUANT_SIZES:
            raise InputError(f"{path}: {name!r} has the unknown type {code}. Upgrade the gguf package.")
        kind, (block, block_size) = gguf.GGMLQuantizationType(code), gguf.GGML_QUANT_SIZES[code]
        if not shape or shape[-1] % block:
            raise ValueError(f"the shape of {name!r} does not fit its type")
        if name in tensors:
            raise ValueError(f"it has two tensors called {name!r}")
        size = math.prod(shape) // block * block_size
        tensors[name] = StoredTensor(name, TYPES.get(kind.name, kind.name), shape, path, start + offset, size, block)
        tensors[name].check_bounds(file_size)
    check_disjoint((tensor.size for tensor in tensors.values()), file_size)
    return GgufFile(metadata, tensors)
