"""The CPU backend. Numba is imported only when a model is loaded."""

from importlib.util import find_spec

from layerdiff.engine.backend import Backend, Settings
from layerdiff.errors import InputError
from layerdiff.models.model import Model


def load(model: Model, settings: Settings) -> Backend:
    if not find_spec("numba"):
        raise InputError("The built-in engine needs Numba. Run: pip install 'layerdiff[engine]'")
    from layerdiff.engine.cpu.backend import CpuBackend

    return CpuBackend(model, settings)
