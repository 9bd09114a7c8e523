"""Captures from Hugging Face transformers. PyTorch is imported only when a capture starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from layerdiff.capturing.options import EngineOptions
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.progress import Progress
from layerdiff.untrusted import user_path

OPTIONS = {"dtype", "attention", "device", "cache", "threads"}


def capture(model: Model, run: Run, output: Path, options: EngineOptions, progress: Progress) -> str:
    if not (find_spec("torch") and find_spec("transformers")):
        raise InputError("This engine needs PyTorch and transformers. Run: pip install 'layerdiff[torch]'")
    progress("Loading transformers", 0)
    from layerdiff.capturing.transformers.running import capture_run

    return capture_run(model, run, output, options, progress)


@contextmanager
def capture_model(model: Any, path: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Record the forward calls of a transformers model, `generate` included, and then leave it as it was.

    The trace holds one sequence, or one batch: a call with no cache, or an empty one, starts it afresh. Without a
    path, it goes to `LAYERDIFF_TRACE`; where that is not set either, the model is not touched.
    """
    target = path or os.environ.get("LAYERDIFF_TRACE")
    if not target:
        yield
        return
    from layerdiff.capturing.transformers.running import recording

    with recording(model, user_path(target)):
        yield
