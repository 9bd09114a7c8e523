"""The index of a safetensors file. The library's NumPy reader has no bfloat16 and maps whole files."""

from pathlib import Path

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.untrusted import check_disjoint, check_shape, parse_json, parsing, whole_numbers
from layerdiff.weights.tensor import StoredTensor, plain_size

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
"""GGUF has the same names for its unquantised types."""


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name, in the order of their data."""
    with parsing(path, "a safetensors file", "Write or download it again."):
        file_size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length + 8 > file_size:
                raise ValueError("its header runs past its end")
            limits.HEADER_BYTES.check(length, path)
            entries = parse_json(file.read(length), path)
        tensors = []
        for name, entry in entries.items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in TYPES:
                raise InputError(f"{path}: {name!r} has type {entry['dtype']}. Save it with 16 or 32 bits.")
            type_name, shape = TYPES[entry["dtype"]], whole_numbers(entry["shape"])
            check_shape(shape, name, path)
            start, stop = whole_numbers(entry["data_offsets"])
            if start < 0 or stop - start != plain_size(type_name, shape):
                raise ValueError(f"the size of {name!r} does not fit its shape")
            tensors.append(StoredTensor(name, type_name, shape, path, 8 + length + start, stop - start))
            tensors[-1].check_bounds(file_size)
        check_disjoint((tensor.size for tensor in tensors), file_size)
    return {tensor.name: tensor for tensor in sorted(tensors, key=lambda tensor: tensor.offset)}
