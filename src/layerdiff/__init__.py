"""layerdiff finds where an LLM inference engine computes something wrong, and why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerdiff.api import check as check
    from layerdiff.errors import InputError as InputError
    from layerdiff.finding import Report as Report
    from layerdiff.models.model import load_model as load_model
    from layerdiff.trace.reading import read_trace as read_trace
    from layerdiff.trace.recorder import Recorder as Recorder

# Loaded on first use, so that an engine that only records pays for no analysis.
_HOMES = {
    "InputError": "errors",
    "Recorder": "trace.recorder",
    "Report": "finding",
    "check": "api",
    "load_model": "models.model",
    "read_trace": "trace.reading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerdiff' has no attribute {name!r}")
    return getattr(import_module(f"layerdiff.{_HOMES[name]}"), name)
