"""Maps an engine's own names onto nodes when a trace is read, so that a mended map needs no new capture."""

import pkgutil
import re
from dataclasses import replace
from importlib import import_module

from layerdiff.dialects.expert_choices import spread_over_experts
from layerdiff.dialects.traced_modules import name_places
from layerdiff.dialects.translation import Translation
from layerdiff.models.model import Model
from layerdiff.trace.trace import Trace


def translate(trace: Trace, model: Model) -> Translation:
    """The dialect of the engine `llama.cpp` is the function `translate` in this package's module `llama_cpp`."""
    module = re.sub(r"\W", "_", str(trace.metadata.get("engine")))
    by_module, trace = name_places(trace, model.traced) if model.traced else ([], trace)
    known = module in {each.name for each in pkgutil.iter_modules(__path__)}
    dialect = getattr(import_module(f"{__name__}.{module}"), "translate", None) if known else None
    translation = dialect(trace, model) if dialect else Translation([(each.name, each) for each in trace.records])
    return replace(translation, records=spread_over_experts([*by_module, *translation.records], model.graph))
