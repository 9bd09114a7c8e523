"""Maps an engine's own names onto nodes when a trace is read, so that a mended map needs no new capture.

The dialect of the engine `llama.cpp` is this package's module `llama_cpp`. Only a trace's own is imported, and what
needs a model only once there is one, so that `diff` and `show` start sooner.
"""

import pkgutil
import re
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from layerdiff.numerics.formats import FLOAT16, FLOAT32, Format
from layerdiff.trace.trace import Named, Trace

if TYPE_CHECKING:
    from layerdiff.dialects.translation import Translation
    from layerdiff.models.model import Model

_WITH_HALF_CACHE = ("eval_callback", "llama.cpp", "llama_debug")


def translate(trace: Trace, model: "Model") -> "Translation":
    from layerdiff.dialects.expert_choices import spread_over_experts
    from layerdiff.dialects.traced_modules import name_places
    from layerdiff.dialects.translation import Translation

    dialect = _of_dialect(trace, "translate")
    by_module, trace = name_places(trace, model.traced) if model.traced else ([], trace)
    translation = dialect(trace, model) if dialect else Translation(_as_named(trace))
    return replace(translation, records=spread_over_experts([*by_module, *translation.records], model.graph))


def name_records(trace: Trace) -> Named:
    """Each record under its node's name, as far as that can be told with no model, or else under its own."""
    named: Named = (_of_dialect(trace, "name_records") or _as_named)(trace)
    return named


def hidden_format(trace: Trace) -> Format:
    """What the engine rounds to by default, though its tensors are float32."""
    return FLOAT16 if trace.metadata.get("engine") in _WITH_HALF_CACHE else FLOAT32


def _of_dialect(trace: Trace, function: str) -> Any:
    module = re.sub(r"\W", "_", str(trace.metadata.get("engine")))
    known = module in {each.name for each in pkgutil.iter_modules(__path__)}
    return getattr(import_module(f"{__name__}.{module}"), function, None) if known else None


def _as_named(trace: Trace) -> Named:
    return [(record.name, record) for record in trace.records]
