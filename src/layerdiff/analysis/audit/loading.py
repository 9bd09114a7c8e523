"""Loads a converted model even if weights are missing or misshapen, since those are findings and not bad input."""

import os

from layerdiff.errors import InputError
from layerdiff.models.architectures import build_graph, find_architecture
from layerdiff.models.builder import Builder
from layerdiff.models.files import open_files
from layerdiff.models.model import Model, load_model
from layerdiff.weights.store import Weight


class _LenientBuilder(Builder):
    """Gives each weight the shape that the config implies, whatever the file holds."""

    def weight(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        return Weight(name, shape, transposed)


def load_converted(
    model: str | os.PathLike[str], original: str | os.PathLike[str], trust_remote_code: bool
) -> tuple[Model, bool]:
    """The model, and whether its weights fit its config, so that it can be run."""
    files = open_files(model)
    try:
        return load_model(model, original=original, trust_remote_code=trust_remote_code), True
    except InputError:
        if find_architecture(files) is None:
            raise
        return Model(str(model), files, build_graph(files, _LenientBuilder)), False
