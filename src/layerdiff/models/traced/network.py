"""The model's own code in float32, with every call of a module passing through a visitor."""

import copy
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from layerdiff.models.traced.parameters import LazyParameter, Shelf

Call = tuple[tuple[str, int], ...]
"""One run of a module: for it and each module around it, the path, and how often it had run there before."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Visitor = Callable[[Call, Callable[..., Any], Arguments], Any]
"""Gets a module's `forward` with its arguments, and returns the module's output."""

# The tokens that an expert gets depend on the input.
_INSIDE_EXPERTS = re.compile(r"(^|\.)experts\.")


def has_boundaries(path: str, module: Module) -> bool:
    """Whether a module's input and output can be nodes. An activation or a dropout is part of what surrounds it."""
    substantial = "Norm" in type(module).__name__ or next(module.parameters(), None) is not None
    return substantial and not _INSIDE_EXPERTS.search(path)


def main_tensor(values: Any) -> Tensor | None:
    """The first floats among a module's arguments or outputs."""
    leaves = [values] if isinstance(values, Tensor) else tree_leaves(values)
    return next((each for each in leaves if isinstance(each, Tensor) and each.is_floating_point()), None)


def standing_alone(values: Any) -> tuple[Any, Tensor | None]:
    """The values and their main tensor, which is copied if it shares its memory with other numbers."""
    tensor = main_tensor(values)
    if tensor is None or isinstance(tensor, LazyParameter):
        return values, None
    if tensor.nbytes == tensor.untyped_storage().nbytes():
        return values, tensor
    alone = tensor.clone(memory_format=torch.contiguous_format)
    return tree_map_only(Tensor, lambda each: alone if each is tensor else each, values), alone


def tensors_in(*values: Any) -> Iterator[Tensor]:
    """Among the arguments or results of one of PyTorch's operations."""
    for each in values:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from tensors_in(*each)


def name_of(operation: Any) -> str:
    """Of one of PyTorch's operations, the same whether or not it works in place."""
    return str(operation.overloadpacket.__name__).strip("_")


class Network:
    def __init__(self, loaded: Any, shelf: Shelf) -> None:
        self.shelf = shelf
        self.lock = threading.RLock()
        """Replays run in several threads."""
        self.calls: list[Call] = []
        """The modules that are running, the innermost last."""
        self._counts: Counter[tuple[Call, str]] = Counter()
        self._visit: Visitor | None = None
        # Built again, because a model that is loaded in 16 bits computes some of its tables in them.
        with init_empty_weights(include_buffers=False):
            self.module: Any = (
                type(loaded)
                ._from_config(
                    copy.deepcopy(loaded.config),
                    dtype=torch.float32,
                    attn_implementation="eager",
                    experts_implementation="eager",
                )
                .eval()
            )
        self.modules: dict[str, Module] = dict(self.module.named_modules())
        saved = loaded.state_dict()
        for path, module in self.modules.items():
            prefix = f"{path}." * bool(path)
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                lazy: Any = LazyParameter.of(prefix + name, parameter.shape, shelf)
                module._parameters[name] = lazy
            for name, buffer in list(module.named_buffers(recurse=False)):
                if prefix + name in saved:
                    module._buffers[name] = saved[prefix + name].to(buffer.dtype, copy=True)
            vars(module)["forward"] = partial(self._forward, path, module.forward)

    def run(self, tokens: Tensor | Sequence[int], visit: Visitor) -> Any:
        """One forward call with no cache."""
        with self.lock, torch.inference_mode(False), torch.no_grad():
            self._visit, self.calls = visit, []
            self._counts.clear()
            try:
                ids = tokens if isinstance(tokens, Tensor) else torch.tensor([tokens])
                return self.module(input_ids=ids, use_cache=False)
            finally:
                self._visit = None

    def _forward(self, path: str, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if self._visit is None:
            return forward(*arguments, **options)
        outer = self.calls[-1] if self.calls else ()
        call = (*outer, (path, self._counts[outer, path]))
        self._counts[outer, path] += 1
        self.calls.append(call)
        try:
            return self._visit(call, forward, (arguments, options))
        finally:
            self.calls.pop()
