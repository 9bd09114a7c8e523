"""What a planted fault is, and the conditions under which one shows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engines.checkpoints import Checkpoint, open_checkpoint
from engines.densities import role_of
from engines.rounding import Rounding
from engines.settings import Settings

FAULTS = {}

PROJECTIONS = "q k v attn_out ffn_gate ffn_up ffn_out"
NORMS = "attn_norm q_norm k_norm ffn_norm final_norm"
ROPE = "q_rope k_rope"


@dataclass(frozen=True)
class Setup:
    """What a fault's conditions look at."""

    model: Settings
    rounding: Rounding
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    also: tuple[str, ...]  # other kinds with exactly the same maths
    roles: tuple[str, ...]  # where it makes error on a full trace, among the roles that the model has
    layers: tuple[int, ...] | None  # None for all
    scope: str | None  # the heads, calls or positions to which it is limited, in words
    conditions: tuple[Callable[[Setup], bool], ...]
    report: str | None  # the public report that it re-creates, in the nearest form that these models allow
    change: type  # a mixin over Engine

    def applies(self, folder, rounding=None, gguf=None):
        """Whether the fault exists in this engine, and is not of the size of its rounding."""
        checkpoint = open_checkpoint(folder, gguf)
        setup = Setup(checkpoint.model, rounding or Rounding(), checkpoint)
        return all(condition(setup) for condition in self.conditions)

    def nodes(self, dump):
        """The names in a full `dump` at which the fault may make error, in order of execution."""
        prefixes = tuple(f"layers.{layer}." for layer in self.layers) if self.layers else ""
        return [name for name in dump if role_of(name) in self.roles and name.startswith(prefixes)]


def plant(name, kind, roles, *conditions, also="", layers=None, scope=None, report=None):
    """Register the decorated mixin. `roles` and `also` are names between spaces; `report` is a path on GitHub."""

    def register(change):
        assert name not in FAULTS, name
        url = report and f"https://github.com/{report}"
        FAULTS[name] = Fault(
            name, kind, tuple(also.split()), tuple(roles.split()), layers, scope, conditions, url, change
        )
        return change

    return register


def family(*names):
    return lambda setup: setup.model.family in names


def blocks(*type_names):
    return lambda setup: setup.checkpoint.block_type in type_names


gpt2 = family("gpt2")
qwen2 = family("qwen2")
qwen3 = family("qwen3")
biased = family("gpt2", "qwen2")
llama_like = family("llama", "mistral", "qwen2", "qwen3")  # RoPE, RMS norm and a gated feed-forward


def grouped(setup):
    return 1 < setup.model.kv_heads < setup.model.heads


def windowed(setup):
    return setup.model.window is not None


def llama3_scaled(setup):
    return setup.model.llama3_scaling is not None


def float32(setup):
    """For faults that 16-bit rounding would drown."""
    rounding = setup.rounding
    return rounding.working == "float32" and not rounding.tf32 and not rounding.quantised_activations


def two_pass_softmax(setup):
    """For faults in the softmax and mix kernels, which an engine with an online softmax does not use."""
    return not setup.rounding.online_softmax


def overflowing(setup):
    """The tiny model of that name, in an engine whose own types can hold its values."""
    bias = setup.checkpoint.tensors.get((1, "q", "bias"))
    return bias is not None and np.abs(bias).max() >= 300 and setup.rounding.working != "float16"
