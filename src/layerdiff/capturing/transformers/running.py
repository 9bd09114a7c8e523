"""Loads a model with transformers, and runs it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from layerdiff.capturing.options import EngineOptions
from layerdiff.capturing.transformers.hooks import instrumented
from layerdiff.capturing.transformers.modules import recording_modules
from layerdiff.capturing.transformers.session import Session
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.models.architectures import architectures
from layerdiff.models.model import Model
from layerdiff.models.traced import Checkpoint, Feeding
from layerdiff.models.traced.loading import load_pretrained, quietly, run_calls
from layerdiff.numerics.formats import TF32, format_named
from layerdiff.progress import Progress


def capture_run(model: Model, run: Run, output: Path, options: EngineOptions, progress: Progress) -> str:
    """Returns how the model crashed, or ""."""
    feeding = model.traced.feeding() if model.traced else Feeding()
    calls = _calls(run, options.cache, feeding)
    with using_threads(options.threads):
        network = load(model, options)
        with recording(network, output, model.traced is not None) as session, torch.inference_mode(), quietly():
            if calls != _calls(run, options.cache, Feeding()):
                added = "several tokens are" if feeding.decodes else "a token is"
                session.recorder.record_gap(
                    f"The calls as given: even in float32, transformers gives this model other logits when {added} "
                    "added to a filled cache, so the tokens were divided otherwise."
                )
            try:
                for index, _ in enumerate(
                    run_calls(network, calls, options.cache and feeding.decodes, feeding.explicit), 1
                ):
                    progress("Running transformers", index / len(calls))
            except (InputError, OSError):
                raise
            except Exception as error:  # whatever the model raises is the engine's crash
                return f"{type(error).__name__}: {error}"
    return ""


def load(model: Model, options: EngineOptions) -> Any:
    trusted = model.traced is not None and model.traced.checkpoint.trust_remote_code
    return load_pretrained(
        Checkpoint(model.name, model.files.path, trusted),
        "Check --attention, --device and --dtype.",
        options.device or "cpu",
        attn_implementation=options.attention,
        dtype=_dtype(options.dtype),
    )


def recording(model: Any, path: Path, by_module: bool = False) -> AbstractContextManager[Session]:
    """Under the names of nodes where the architecture has a graph, and else under those of its modules."""
    # A compiled model or an adapter wraps the transformers model.
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    whole: Any = next((each for each in modules if isinstance(each, transformers.PreTrainedModel)), None)
    if whole is None:
        raise InputError("capture_model takes a transformers model. Record any other with layerdiff.Recorder.")
    known = whole.config.model_type in architectures() and not by_module
    return instrumented(whole, path) if known else recording_modules(whole, path)


def _calls(run: Run, use_cache: bool, feeding: Feeding) -> list[list[int]]:
    """Without a cache, all the tokens go into one call."""
    first, *later = run.as_calls()
    if not (use_cache and feeding.decodes):
        return [run.tokens.tolist()]
    return [first, *(later if feeding.chunks else ([token] for call in later for token in call))]


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _dtype(name: str | None) -> Any:
    if name in (None, "auto"):
        return "auto"
    try:
        number_format = format_named(str(name).removeprefix("torch."))
    except InputError:
        number_format = None
    if number_format is None or number_format == TF32:
        raise InputError(f"Unknown --dtype {name!r}. Use float32, float16 or bfloat16.")
    return getattr(torch, number_format.name)
