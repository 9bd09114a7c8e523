"""All known faults: the built-in ones and any that the user has registered."""

import pkgutil
from importlib import import_module

from layerdiff.faults import kinds
from layerdiff.faults.definition import KINDS, REGISTRY, Fault


def list_faults() -> list[Fault]:
    """Every fault, the most specific kinds first."""
    for module in pkgutil.iter_modules(kinds.__path__):
        import_module(f"{kinds.__name__}.{module.name}")
    return sorted(REGISTRY.values(), key=lambda fault: KINDS.index(fault.kind))
