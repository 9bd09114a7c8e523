"""A model: its graph and the files that it reads."""

import os
from dataclasses import dataclass

from layerdiff.errors import InputError
from layerdiff.graph.node import Graph
from layerdiff.graph.run import Run
from layerdiff.models.architectures import build_graph
from layerdiff.models.files import ModelFiles, open_files
from layerdiff.weights.store import Store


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
