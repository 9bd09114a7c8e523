"""A model: its graph and the files that it reads."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from layerdiff.errors import InputError
from layerdiff.graph.node import Graph
from layerdiff.graph.run import Run
from layerdiff.models import gpt2, llama, qwen2, qwen3
from layerdiff.models.builder import Builder
from layerdiff.models.files import ModelFiles, open_files
from layerdiff.weights.store import Store

ARCHITECTURES: dict[str, Callable[[Builder], None]] = {
    "gpt2": gpt2.build,
    "llama": llama.build,
    "mistral": llama.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
}


@dataclass(frozen=True)
class Model:
    name: str
    files: ModelFiles
    graph: Graph

    @property
    def store(self) -> Store:
        return self.files.store

    @property
    def vocabulary(self) -> int:
        return self.graph["logits"].width

    @property
    def longest_input(self) -> int | None:
        """The number of learnt positions, if the model has them."""
        table = self.graph["embed"].operation.weights().get("position_table")
        return table.shape[0] if table else None

    def check_input(self, run: Run) -> None:
        outside = run.tokens[(run.tokens < 0) | (run.tokens >= self.vocabulary)]
        if outside.size:
            raise InputError(
                f"Token id {outside[0]} is outside the vocabulary of {self.name} (0 to {self.vocabulary - 1}). "
                "Check the ids, and that --model is the model that the engine ran."
            )
        if self.longest_input and len(run) > self.longest_input:
            raise InputError(f"{self.name} has {self.longest_input} positions, not {len(run)}. Use a shorter input.")


ModelSource = str | os.PathLike[str] | Model


def load_model(model: ModelSource) -> Model:
    """Load a Hugging Face id, a model folder or a GGUF file. No weights are read yet."""
    if isinstance(model, Model):
        return model
    files = open_files(model)
    return Model(str(model), files, build_graph(files))


def build_graph(files: ModelFiles) -> Graph:
    config = files.config
    architecture = str(config.get("model_type"))
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"{config.origin}: the architecture {architecture!r} is not supported. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    config.require("quantization_config", None)
    config.get("max_position_embeddings")  # with RoPE it is advice, not maths
    builder = Builder(config, files.store, files.is_gguf)
    ARCHITECTURES[architecture](builder)
    config.refuse_unread()
    return builder.graph()
