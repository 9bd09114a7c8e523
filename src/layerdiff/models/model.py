"""A model: its graph and the files that it reads."""

import os
from dataclasses import dataclass, replace

from layerdiff.errors import InputError
from layerdiff.graph.node import Graph
from layerdiff.graph.run import Run
from layerdiff.models.architectures import build_graph, find_architecture
from layerdiff.models.config import UnsupportedSetting
from layerdiff.models.files import ModelFiles, open_files
from layerdiff.models.traced import Checkpoint, Traced
from layerdiff.models.traced.opening import open_traced
from layerdiff.weights.store import Store


@dataclass(frozen=True)
class Model:
    name: str
    files: ModelFiles
    graph: Graph
    traced: Traced | None = None
    """Where transformers is the reference, since there is no built-in graph."""

    @property
    def store(self) -> Store:
        return self.traced.store if self.traced else self.files.store

    @property
    def vocabulary(self) -> int:
        return self.graph["logits"].width

    @property
    def longest_input(self) -> int | None:
        """The number of learnt positions, if the model has them, or the most that a traced graph can replay."""
        table = self.graph["embed"].operation.weights().get("position_table")
        return table.shape[0] if table else self.traced.longest_input if self.traced else None

    def for_length(self, length: int) -> "Model":
        """With the finest graph that is known to hold for this many tokens."""
        return replace(self, graph=self.traced.graph_for(length)) if self.traced else self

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


def load_model(
    model: ModelSource, *, original: str | os.PathLike[str] | None = None, trust_remote_code: bool = False
) -> Model:
    """Load a Hugging Face id, a model folder or a GGUF file. With a built-in graph, no weights are read yet.

    Without one, transformers is the reference. For a GGUF file it then runs the `original`, with the file's weights.
    `trust_remote_code` lets it run code that comes with the model.
    """
    if isinstance(model, Model):
        return model
    files = open_files(model)
    why = f"layerdiff has no graph for the architecture {files.config.get('model_type')!r}"
    if find_architecture(files):
        try:
            return Model(str(model), files, build_graph(files))
        except UnsupportedSetting as refusal:
            why = f"layerdiff's graph does not implement {refusal.setting}"
    name, source = (str(original), open_files(original)) if original and files.is_gguf else (str(model), files)
    traced = open_traced(files, source, Checkpoint(name, source.path, trust_remote_code), why)
    return Model(str(model), files, traced.graph_for(0), traced)
