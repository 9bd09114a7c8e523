"""Records a forward call: the tensors at the modules' boundaries, and the operations that lead from one to the next."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from layerdiff.models.traced.network import Arguments, Call, Network, name_of, standing_alone, tensors_in
from layerdiff.models.traced.parameters import LazyParameter
from layerdiff.numerics.formats import Array

Side = Literal["input", "output"]
TOKENS = 0
"""The number of the memory that holds the token ids."""


@dataclass(frozen=True)
class Computed:
    """One of PyTorch's operations. Memory goes by number, and all views of a tensor share it."""

    name: str
    call: Call
    reads: list[int]
    writes: list[int]
    parameters: list[str]
    constants: list[float]
    operands: list[Array]
    """Kept only for a product of two stacks of matrices, and for a softmax."""


@dataclass(frozen=True)
class Crossed:
    """The main tensor that enters or leaves a module."""

    call: Call
    side: Side
    memory: int | None
    values: Array | None
    leaving: list[int] = field(default_factory=list)
    """The memory of all the outputs."""
    with_choices: bool = False
    """As many integers leave with it, as the chosen experts leave a router with their weights."""


@dataclass
class Tape:
    events: list[Computed | Crossed] = field(default_factory=list)
    outputs: dict[Call, tuple[list[Any], Any]] = field(default_factory=dict)
    """Each output's leaves, with tensors emptied, and its structure."""
    buffers: dict[int, Array] = field(default_factory=dict)
    """The model's vectors of floats that are no parameters."""


def record(network: Network, tokens: Sequence[int]) -> Tape:
    ids = torch.tensor([tokens])
    recorder = _Recorder(network, ids)
    with recorder:
        network.run(ids, recorder.visit)
    return recorder.tape


class _Recorder(TorchDispatchMode):
    def __init__(self, network: Network, ids: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.network, self.tape = network, Tape()
        self._numbers: Any = WeakIdKeyDictionary()
        self._counter = itertools.count(TOKENS)
        self._memory(ids)
        for buffer in network.module.buffers():
            if buffer.ndim == 1 and buffer.is_floating_point():
                self.tape.buffers[self._memory(buffer)] = buffer.numpy()

    def visit(self, call: Call, forward: Callable[..., Any], arguments: Arguments) -> Any:
        (positional, named), entering = standing_alone(arguments)
        self.tape.events.append(Crossed(call, "input", *self._look_at(entering)))
        output, main = standing_alone(forward(*positional, **named))
        tensors = [each for each in tree_leaves(output) if isinstance(each, Tensor)]
        leaving = [self._memory(each) for each in tensors if not isinstance(each, LazyParameter)]
        with_choices = main is not None and any(
            each.shape == main.shape and not each.is_floating_point() for each in tensors
        )
        self.tape.events.append(Crossed(call, "output", *self._look_at(main), leaving, with_choices))
        leaves, structure = tree_flatten(output)
        emptied = [(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves]
        self.tape.outputs[call] = emptied, structure
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        tensors, name = list(tensors_in(*given)), name_of(func)
        plain = [each for each in tensors if not isinstance(each, LazyParameter)]
        result = func(*args, **(kwargs or {}))
        if func.is_view and len(plain) == len(tensors):
            return result
        if name.startswith("new_") or name.endswith("_like"):  # they take only a shape and a type
            tensors = plain = []
        scalars = [each.item() for each in plain if each.numel() == 1 and each.is_floating_point()]
        operands = plain[-2:] if name in ("bmm", "baddbmm") else plain if name == "softmax" else []
        self.tape.events.append(
            Computed(
                name,
                self.network.calls[-1] if self.network.calls else (),
                [self._memory(each) for each in plain],
                [self._memory(each) for each in tensors_in(result)],
                [each.path for each in tensors if isinstance(each, LazyParameter)],
                [*(each for each in given if isinstance(each, float)), *scalars],
                [each.numpy().copy() for each in operands],
            )
        )
        return result

    def _look_at(self, tensor: Tensor | None) -> tuple[int | None, Array | None]:
        return (None, None) if tensor is None else (self._memory(tensor), tensor.numpy().copy())

    def _memory(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage not in self._numbers:
            self._numbers[storage] = next(self._counter)
        return int(self._numbers[storage])
