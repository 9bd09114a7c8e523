"""Finds an engine by name: `llama.cpp` is the module `llama_cpp` of this package."""

from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from layerdiff.capturing.options import EngineOptions
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.progress import Progress

ENGINES = ("transformers", "llama.cpp", "onnx", "builtin")
_ELSEWHERE = {"builtin": "layerdiff.engine.capture"}  # it builds on the core, which therefore cannot import it


class Engine(Protocol):
    OPTIONS: set[str]

    def capture(self, model: Model, run: Run, output: Path, options: EngineOptions, progress: Progress) -> str:
        """Write a trace at `output`, and say how the engine crashed, if it did."""


def find_engine(name: str, options: EngineOptions) -> Engine:
    modules = {each.replace(".", "_"): each for each in ENGINES}
    module = name.lower().replace(".", "_").replace("-", "_")
    if module not in modules:
        raise InputError(
            f"Unknown engine {name!r}. Use {', '.join(ENGINES)}, or run your own: check --model M -- COMMAND."
        )
    engine = cast(Engine, import_module(_ELSEWHERE.get(module, f"{__package__}.{module}")))
    refused = [field for field in options.given() if field not in engine.OPTIONS]
    if refused:
        taken = ", ".join(sorted(map(flag_of, engine.OPTIONS)))
        raise InputError(f"{modules[module]} does not take {flag_of(refused[0])}. Leave it out; it takes {taken}.")
    return engine


def flag_of(field: str) -> str:
    return "--no-cache" if field == "cache" else "--" + field.replace("_", "-")
