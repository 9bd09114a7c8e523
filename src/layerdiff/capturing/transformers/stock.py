"""Finds the layers that run only PyTorch's and transformers' own code, so that one of them can vouch for the others."""

import inspect
import os
import sys

from torch.nn import Module
from torch.nn.modules import module as every_module
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# transformers lets `kernels` turn its helper functions into modules.
_PACKAGES = ("torch", "transformers", "kernels")
_HELPERS = ("apply_rotary_pos_emb", "rotate_half")


def stock_code(layer: Module) -> frozenset[type] | None:
    """The classes of a stock layer whose tensors are costly to copy. Ask before attaching anything to it."""
    return frozenset(map(type, layer.modules())) if copies_are_costly(layer) and _is_stock(layer) else None


def copies_are_costly(layer: Module) -> bool:
    """On a GPU, launching a copy takes about as long as the operation that made the tensor."""
    return next(layer.parameters()).is_cuda


def _is_stock(layer: Module) -> bool:
    """With SDPA attention."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return False
    functions = [ALL_ATTENTION_FUNCTIONS["sdpa"]]
    for module in layer.modules():
        hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        if hooked or getattr(module, "inplace", False):
            return False
        home = vars(sys.modules[type(module).__module__])
        parts = [module, *(home[name] for name in _HELPERS if name in home)]
        functions += [type(part).forward if isinstance(part, Module) else part for part in parts]
    # By where the code is, since a wrapper copies the name and the module of what it wraps.
    homes = tuple(sys.modules[name].__path__[0] + os.sep for name in _PACKAGES if name in sys.modules)
    return all(inspect.isfunction(each) and each.__code__.co_filename.startswith(homes) for each in functions)
