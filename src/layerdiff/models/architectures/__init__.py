"""One module for each `model_type`, with a function `build(builder)`. They are listed nowhere else."""

import importlib
import pkgutil
from collections.abc import Callable

from layerdiff.errors import InputError
from layerdiff.graph.node import Graph
from layerdiff.models.builder import Builder
from layerdiff.models.files import ModelFiles


def architectures() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def find_architecture(files: ModelFiles) -> Callable[[Builder], None] | None:
    """The function that builds the model's graph, if there is one."""
    model_type = str(files.config.get("model_type"))
    for name in architectures():
        if model_type in (name, name.replace("_", "")):  # GGUF spells them without underscores
            build: Callable[[Builder], None] = importlib.import_module(f"{__name__}.{name}").build
            return build
    return None


def build_graph(files: ModelFiles, kind: type[Builder] = Builder) -> Graph:
    config = files.config
    build = find_architecture(files)
    if build is None:
        raise InputError(
            f"{config.origin}: the architecture {config.get('model_type')!r} is not supported. "
            f"Use a model of one of these: {', '.join(architectures())}."
        )
    config.require("quantization_config", None)
    builder = kind(config, files.store, files.is_gguf)
    build(builder)
    builder.config.get("max_position_embeddings")  # with RoPE it is advice, not maths
    builder.config.refuse_unread()
    return builder.graph()
