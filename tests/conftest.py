"""Models and a command line for every test."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from engines import other_architectures, tiny_models
from layerdiff.cli import main
from layerdiff.models.files import open_files

# Triton reads this when it is imported, which transformers may do before any test of the kernels.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of one of `tiny_models.NAMES`. Tests share it, so copy it before changing it."""
    return functools.cache(lambda name: tiny_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """The same for any `model_type` of transformers, with `changes` to its config."""
    build = functools.cache(
        lambda name, changes: other_architectures.build(name, tmp_path_factory.mktemp(name), **json.loads(changes))
    )
    return lambda name, **changes: build(name, json.dumps(changes))


@pytest.fixture(scope="session")
def smollm_folder() -> Path:
    return open_files("HuggingFaceTB/SmolLM2-135M-Instruct").path


@pytest.fixture(scope="session")
def gpt2_folder() -> Path:
    return open_files("openai-community/gpt2").path


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process: `cli("check", trace, "--model", folder).status`."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture
def card(monkeypatch):
    """The GPU or, without one, the CPU standing in for it."""
    import torch

    import without_gpu

    if not torch.cuda.is_available():
        without_gpu.use_the_cpu(monkeypatch)
        without_gpu.mend_interpreter(monkeypatch)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
