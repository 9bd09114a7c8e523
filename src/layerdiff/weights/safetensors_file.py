"""The index of a safetensors file. The library's NumPy reader has no bfloat16 and maps whole files."""

import json
from pathlib import Path

from layerdiff.errors import InputError
from layerdiff.weights.tensor import StoredTensor, plain_size

_LARGEST_HEADER = 100_000_000  # the format's own limit
TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
    "BOOL": "bool",
}


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name, in the order of their data."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LARGEST_HEADER or length + 8 > file_size:
            raise InputError(f"{path} is cut short or is not a safetensors file. Copy or download it again.")
        text = file.read(length)
    tensors = []
    try:
        for name, entry in json.loads(text).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in TYPES:
                raise InputError(f"{path}: {name!r} has type {entry['dtype']}. Save it with 16 or 32 bits.")
            type_name, shape = TYPES[entry["dtype"]], tuple(map(int, entry["shape"]))
            start, stop = map(int, entry["data_offsets"])
            if min((start, *shape)) < 0 or stop - start != plain_size(type_name, shape):
                raise ValueError(f"the size of {name!r} does not fit its shape")
            tensors.append(StoredTensor(name, type_name, shape, path, 8 + length + start, stop - start))
            tensors[-1].check_bounds(file_size)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(f"{path} has a damaged safetensors header ({error}). Write the file again.") from None
    return {tensor.name: tensor for tensor in sorted(tensors, key=lambda tensor: tensor.offset)}
