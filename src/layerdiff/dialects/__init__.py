"""Maps an engine's own names onto nodes when a trace is read, so that a mended map needs no new capture."""

from collections.abc import Callable
from importlib import import_module

from layerdiff.dialects.translation import Translation
from layerdiff.models.model import Model
from layerdiff.trace.trace import Trace

_MODULES: dict[str, str] = {}
"""For each `engine` of a trace's metadata, the module of this package whose `translate` understands it."""


def translate(trace: Trace, model: Model) -> Translation:
    module = _MODULES.get(str(trace.metadata.get("engine")))
    if module is None:
        return Translation([(record.name, record) for record in trace.records])
    dialect: Callable[[Trace, Model], Translation] = import_module(f"{__name__}.{module}").translate
    return dialect(trace, model)
