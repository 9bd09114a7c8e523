"""Tensors `[experts, outputs, inputs]` as one matrix for each expert, so that each can be read by itself."""

import re
from collections.abc import Mapping
from dataclasses import replace

from layerdiff.weights.tensor import StoredTensor

_STACK = re.compile(r"_exps\.weight$|\.experts\.\w+$")
_MOST_EXPERTS = 4096


def slice_name(stack: str, index: int) -> str:
    return f"{stack}[{index}]"


def stack_name(name: str) -> str:
    """The file's name for the tensor that holds `name`."""
    return name.partition("[")[0]


def with_slices(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    result = dict(tensors)
    for stack in tensors.values():
        if len(stack.shape) == 3 and _STACK.search(stack.name) and 0 < stack.shape[0] <= _MOST_EXPERTS:
            size = stack.size // stack.shape[0]
            for index in range(stack.shape[0]):
                name, offset = slice_name(stack.name, index), stack.offset + index * size
                result[name] = replace(stack, name=name, shape=stack.shape[1:], offset=offset, size=size)
    return result
