"""Loads a model with transformers, and runs it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from layerdiff.capturing.options import EngineOptions
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import TF32, format_named
from layerdiff.progress import Progress


def load(model: Model, options: EngineOptions) -> Any:
    settings: dict[str, Any] = {"attn_implementation": options.attention, "dtype": _dtype(options.dtype)}
    path = model.files.path
    if model.files.is_gguf:
        path, settings["gguf_file"] = path.parent, path.name
    logging: Any = transformers.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        network: Any = transformers.AutoModelForCausalLM.from_pretrained(path, **settings)
        return network.to(options.device or "cpu").eval()
    except Exception as error:  # a missing device alone is reported by three different classes
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"transformers could not load {model.name} ({type(error).__name__}: {cause}). "
            "Check --attention, --device and --dtype."
        ) from error
    finally:
        if had_bars:
            logging.enable_progress_bar()


def forward_calls(network: Any, run: Run, use_cache: bool, progress: Progress) -> None:
    """Without a cache, all the tokens go into one call."""
    calls = run.as_calls() if use_cache else [run.tokens.tolist()]
    keyword = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    cache = transformers.DynamicCache(config=network.config) if use_cache else None
    with torch.inference_mode():
        for index, ids in enumerate(calls):
            progress("Running transformers", index / len(calls))
            network(torch.tensor([ids], device=network.device), use_cache=use_cache, **{keyword: cache})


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
