"""The sizes by which a server describes its model: `meta` in `/v1/models`, as llama.cpp writes it."""

import math
from collections.abc import Mapping
from typing import Any

from layerdiff.models.model import Model
from layerdiff.servers.server import whole_number
from layerdiff.weights.stacks import stack_name

META_KEYS = {"vocabulary": "n_vocab", "width": "n_embd", "parameters": "n_params", "bytes": "size"}


def sizes_of(model: Model) -> dict[str, int]:
    """Of its own files, with each stack of experts counted once."""
    tensors = [tensor for name, tensor in model.files.store.tensors.items() if stack_name(name) == name]
    return {
        "vocabulary": model.vocabulary,
        "width": model.graph["embed"].width,
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "bytes": sum(tensor.size for tensor in tensors),
    }


def listed_sizes(listed: Mapping[str, Any]) -> dict[str, int]:
    """Those that a model's entry gives."""
    meta = listed.get("meta") or {}
    return {name: whole_number(meta[key]) for name, key in META_KEYS.items() if key in meta}
