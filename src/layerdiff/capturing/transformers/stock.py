"""Tells whether a layer runs only PyTorch's and transformers' own code, which overwrites nothing that is captured."""

import inspect
import os
import sys

import torch
import transformers
from torch.nn import Module
from torch.nn.modules import module as every_module
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_HOMES = tuple(os.path.dirname(inspect.getfile(package)) + os.sep for package in (torch, transformers))
_HELPERS = ("apply_rotary_pos_emb", "rotate_half")


def is_stock(layer: Module) -> bool:
    """With SDPA attention. Ask before attaching anything to the layer."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return False
    functions = [ALL_ATTENTION_FUNCTIONS["sdpa"]]
    for module in layer.modules():
        hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        if hooked or getattr(module, "inplace", False):
            return False
        home = vars(sys.modules[type(module).__module__])
        functions += [type(module).forward, *(home[name] for name in _HELPERS if name in home)]
    # By where the code is, since a wrapper copies the name and the module of what it wraps.
    return all(inspect.isfunction(each) and each.__code__.co_filename.startswith(_HOMES) for each in functions)
