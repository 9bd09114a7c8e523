"""Faults to plant in the plain engine, each written as the bug would be: `Engine(folder, faults=[FAULTS[name]])`.

Roles hold for input like `varied_calls`: 64 tokens or more, in a prefill, a second chunk and decode steps.
"""

from engines.planted import (
    blind,
    caches,
    kernels,
    llama_orch,
    masks,
    norms,
    operations,
    positions,
    quantisation,
    weights,
)
from engines.planted.fault import FAULTS, Fault
from engines.planted.llama_orch import ORCH_FAULTS, ORCH_FAULTS_WITH_DOWN_WEIGHT

__all__ = [
    "FAULTS",
    "ORCH_FAULTS",
    "ORCH_FAULTS_WITH_DOWN_WEIGHT",
    "Fault",
    "blind",
    "caches",
    "kernels",
    "llama_orch",
    "masks",
    "norms",
    "operations",
    "positions",
    "quantisation",
    "weights",
]
