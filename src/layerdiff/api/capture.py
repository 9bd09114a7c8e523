"""Record a trace from an engine that layerdiff can run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerdiff.capturing.engines import find_engine
from layerdiff.capturing.options import EngineOptions
from layerdiff.drafts import drafted
from layerdiff.errors import InputError
from layerdiff.inputs.given import Tokens, read_input
from layerdiff.models.model import ModelSource, load_model
from layerdiff.progress import Progress, silent
from layerdiff.trace.recorder import check_replaceable, mark_stopped
from layerdiff.untrusted import user_path


@dataclass(frozen=True)
class Capture:
    """Stands for its path wherever a trace is wanted."""

    path: Path
    crash: str
    """How the engine died, if it did. The trace then holds what came before."""

    def __fspath__(self) -> str:
        return str(self.path)


def capture(
    engine: str,
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    tokens: Tokens = None,
    prompt: str | None = None,
    length: int | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **engine_options: Any,
) -> Capture:
    """Run `engine` and write a trace folder at `output`. `engine_options` are the fields of `EngineOptions`."""
    if tokens is not None and prompt is not None:
        raise InputError("A capture runs one input. Give --tokens or --prompt; `check` is what compares the two.")
    options = EngineOptions.from_keywords(engine_options)
    runner = find_engine(engine, options)
    loaded = load_model(model, trust_remote_code=trust_remote_code)
    run = read_input(loaded, tokens, prompt, length).run_or_default(loaded)
    path = user_path(output)
    check_replaceable(path)
    with drafted(path) as draft:
        crash = runner.capture(loaded, run, draft, options, progress)
        if crash:
            mark_stopped(draft, f"the engine crashed: {crash}")
    return Capture(path, crash)
