import pytest

from engines.planted import FAULTS
from pairings import CALLS
from scoring import run_engine


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen2")


@pytest.fixture
def run(folder):
    return lambda *faults, **options: run_engine(folder, *map(FAULTS.get, faults), **{"calls": CALLS} | options)
