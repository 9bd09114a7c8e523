"""layerdiff finds where an LLM inference engine computes something wrong, and why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerdiff.api.audit import audit as audit
    from layerdiff.api.capture import capture as capture
    from layerdiff.api.check import check as check
    from layerdiff.api.convert import convert as convert
    from layerdiff.api.demo import demo as demo
    from layerdiff.api.diff import diff as diff
    from layerdiff.api.generate import generate as generate
    from layerdiff.api.generate import load_engine as load_engine
    from layerdiff.api.header import header as header
    from layerdiff.api.history import history as history
    from layerdiff.api.probe import probe as probe
    from layerdiff.api.serve import serve as serve
    from layerdiff.api.show import show as show
    from layerdiff.capturing.transformers import capture_model as capture_model
    from layerdiff.errors import InputError as InputError
    from layerdiff.faults.catalogue import list_faults as list_faults
    from layerdiff.finding import Report as Report
    from layerdiff.models.model import load_model as load_model
    from layerdiff.trace.reading import read_trace as read_trace
    from layerdiff.trace.recorder import Recorder as Recorder

# Loaded on first use, so that an engine that only records pays for no analysis.
_HOMES = {
    "InputError": "errors",
    "Recorder": "trace.recorder",
    "Report": "finding",
    "audit": "api.audit",
    "capture": "api.capture",
    "capture_model": "capturing.transformers",
    "check": "api.check",
    "convert": "api.convert",
    "demo": "api.demo",
    "diff": "api.diff",
    "generate": "api.generate",
    "header": "api.header",
    "history": "api.history",
    "list_faults": "faults.catalogue",
    "load_engine": "api.generate",
    "load_model": "models.model",
    "probe": "api.probe",
    "read_trace": "trace.reading",
    "serve": "api.serve",
    "show": "api.show",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("layerdiff.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'layerdiff' has no attribute {name!r}")
    return getattr(import_module(f"layerdiff.{_HOMES[name]}"), name)
