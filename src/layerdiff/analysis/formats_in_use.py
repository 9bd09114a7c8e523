"""Learns an engine's number formats from what its trace declares and from the values themselves."""

from collections import Counter, defaultdict

import numpy as np

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.implied_formats import branch_format
from layerdiff.graph.evaluate import Evaluator
from layerdiff.models.model import Model
from layerdiff.numerics.formats import FLOAT32, TF32, TRUNCATED_TF32, BlockFormat, Format, format_named
from layerdiff.numerics.precision import Point, Precision

_CACHED_ROLES = ("k_cache", "v_cache")
_MAY_BE_CACHED = (*_CACHED_ROLES, "k", "k_rope", "v")


def cache_points(number_format: Format) -> dict[Point, Format | BlockFormat]:
    """Attention kernels cast the other side of each product to the cache's type."""
    return {"cache": number_format, "query": number_format, "probability": number_format}


def product_points(number_format: Format) -> dict[Point, Format | BlockFormat]:
    """Both sides of every product."""
    return {"operand": number_format, "weight": number_format, **cache_points(number_format)}


def learn_precision(binding: Binding, model: Model, declared: str | None) -> Precision:
    """The precision that the evidence shows. A `declared` working type overrides the one in the values."""
    _discount_copied_embedding(binding, model)
    formats = _role_formats(binding)
    quantised = any(tensor.block > 1 for tensor in model.store.tensors.values())
    named = format_named(declared) if declared else None
    if named == TF32:
        precision = Precision(quantised_operands=quantised).allowing(product_points(TRUNCATED_TF32))
    elif named is None and binding.precision is not None:
        precision = binding.precision
    else:
        working = named or _working_format(formats) or branch_format(model.graph, binding.observed)
        precision = Precision(working, quantised_operands=quantised)
    for role in _MAY_BE_CACHED:
        if formats.get(role, FLOAT32).bits < precision.working.bits:
            precision = precision.allowing(cache_points(formats[role]))
    return precision


def _discount_copied_embedding(binding: Binding, model: Model) -> None:
    """Rows of a 16-bit table fit 16 bits in any engine, and no digit of them was lost."""
    embed = binding.observed.get("embed")
    if embed is not None and embed.format != FLOAT32:
        ((_, exact),) = Evaluator(model.graph, model.store, binding.run).values({"embed": embed.rows[:8]})
        if embed.format.holds(np.ascontiguousarray(exact)):
            embed.format = FLOAT32


def _role_formats(binding: Binding) -> dict[str, Format]:
    """For each role, the widest format among its first, middle and last layer: a fault can make one look narrow."""
    by_role = defaultdict(list)
    for observation in binding.observed.values():
        by_role[observation.node.role].append(observation)
    by_role.pop("embed", None)
    return {
        role: max((each[index].format for index in (0, len(each) // 2, -1)), key=lambda found: found.bits)
        for role, each in by_role.items()
    }


def _working_format(formats: dict[str, Format]) -> Format | None:
    """A narrow format that a fair share of the operations produce. Engines keep some, like the residual, wider."""
    computed = [each for role, each in formats.items() if role not in _MAY_BE_CACHED] or list(formats.values())
    counts = Counter(each for each in computed if each != FLOAT32)
    common = [each for each, count in counts.items() if 4 * count >= len(computed)]
    return min(common, key=lambda each: each.bits, default=None)
