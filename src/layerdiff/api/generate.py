"""Generate text with the built-in engine."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from layerdiff.api.user_faults import load_fault_files
from layerdiff.engine.capture import Recording
from layerdiff.engine.decoding import Decoding
from layerdiff.engine.generation import Engine, Generation, Prompt
from layerdiff.engine.loading import prepare
from layerdiff.engine.token_faults import TOKEN_FAULTS, faulty_encoder
from layerdiff.errors import InputError
from layerdiff.models.architectures import build_graph
from layerdiff.models.files import open_files
from layerdiff.models.model import Model, ModelSource
from layerdiff.trace.recorder import Recorder
from layerdiff.untrusted import user_path


def load_engine(
    model: ModelSource,
    *,
    context: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    fault: str | None = None,
    faults: Iterable[str | os.PathLike[str]] = (),
) -> Engine:
    """Load a model once, for any number of calls of `generate` or of the result's own `stream`."""
    load_fault_files(faults)
    if not isinstance(model, Model):  # `load_model` would turn to transformers for other architectures
        files = open_files(model)
        model = Model(str(model), files, build_graph(files))
    if fault is not None and fault in TOKEN_FAULTS:
        encoder = faulty_encoder(model, fault)
        return Engine(model, prepare(model, context=context, threads=threads, device=device)[0], fault, encoder)
    return Engine(model, *prepare(model, context=context, threads=threads, device=device, fault=fault))


def generate(
    model: ModelSource | Engine,
    prompt: Prompt,
    *,
    on_text: Callable[[str], object] | None = None,
    trace: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Generation:
    """Continue `prompt`, which is text, ids, or a list of chat messages.

    `options` are the fields of `Decoding` and, unless `model` is loaded already, the arguments of `load_engine`.
    `on_text` gets the text as it is made. `trace` is a folder in which to record every forward call.
    """
    loading = {name: options.pop(name) for name in load_engine.__kwdefaults__ or () if name in options}
    decoding = Decoding(**options)
    if isinstance(model, Engine) and loading:
        raise InputError(f"{next(iter(loading))} is set when an engine is loaded. Pass it to load_engine.")
    engine = model if isinstance(model, Engine) else load_engine(model, **loading)
    ids = engine.encode(prompt)
    with ExitStack() as stack:
        backend = engine.backend
        if trace is not None:
            recorder = stack.enter_context(Recorder(user_path(trace)))
            backend = Recording(engine.model, backend, recorder, engine.planted)
        generation = Generation(engine, backend, ids, decoding)
        for token in generation:
            if on_text:
                on_text(token.text)
    return generation
