"""All known faults: the built-in ones and any that the user has registered."""

import pkgutil
from importlib import import_module

from layerdiff.faults import kinds
from layerdiff.faults.definition import KINDS, REGISTRY, Fault
from layerdiff.faults.described import DESCRIBED, Description
from layerdiff.faults.in_experts import extended_to_experts


def list_faults() -> list[Fault]:
    """Every fault, the most specific kinds first."""
    for module in pkgutil.iter_modules(kinds.__path__):
        import_module(f"{kinds.__name__}.{module.name}")
    REGISTRY.update({name: extended_to_experts(fault) for name, fault in REGISTRY.items() if fault.in_experts})
    return sorted(REGISTRY.values(), key=lambda fault: KINDS.index(fault.kind))


def list_descriptions() -> list[Description]:
    """Every id that a finding can carry, by kind: those searched for, and those with checks of their own."""
    searched = [Description(each.id, each.explanation, each.needs, each.fix) for each in list_faults()]
    described = [*searched, *(each for each in DESCRIBED.values() if each.id not in REGISTRY)]
    order = list(dict.fromkeys(each.kind for each in described))
    return sorted(described, key=lambda each: order.index(each.kind))
