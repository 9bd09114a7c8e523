"""Loads a model with transformers, and feeds it forward calls."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from layerdiff.errors import InputError
from layerdiff.models.traced import Checkpoint
from layerdiff.untrusted import user_path

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars, and its advice on kernels and settings that the user did not choose."""
    logging: Any = transformers.utils.logging
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def cause_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def load_pretrained(checkpoint: Checkpoint, advice: str, device: str = "cpu", **settings: Any) -> Any:
    """Raises InputError, which ends in `advice`, unless every weight comes from the checkpoint."""
    # A config may name a kernel on the hub, which transformers would fetch and run.
    settings = {"attn_implementation": None, "experts_implementation": None} | settings
    source: Path | str = checkpoint.path
    if checkpoint.path.is_file():
        source, settings["gguf_file"] = checkpoint.path.parent, checkpoint.path.name
    elif checkpoint.trust_remote_code and not user_path(checkpoint.name).exists():
        # A model's code is not among the files that layerdiff fetches. The cache names a folder after its commit.
        source, settings["revision"] = checkpoint.name, checkpoint.path.name
    auto: Any = transformers.AutoModelForCausalLM
    try:
        with quietly():
            network, report = auto.from_pretrained(
                source, trust_remote_code=checkpoint.trust_remote_code, output_loading_info=True, **settings
            )
            network.to(device).eval()
    except Exception as error:  # a missing device alone is reported by three different classes
        if "ignore_mismatched_sizes" in str(error):  # its message points to a table that was not printed
            raise InputError(
                f"{checkpoint.name}: the weights have other shapes than the config implies. "
                "Use the config that belongs to these weights."
            ) from error
        raise InputError(f"transformers could not load {checkpoint.name} ({cause_of(error)}). {advice}") from error
    if missing := sorted(report["missing_keys"]):  # transformers fills them with random values
        raise InputError(f"{checkpoint.name}: the weight {missing[0]} is missing. Convert or download the model again.")
    return network


def run_calls(
    network: Any, calls: Sequence[Sequence[int]], use_cache: bool = True, explicit: bool = False
) -> Iterator[Tensor]:
    """Yield the logits `[tokens, vocabulary]` of each call. Unless `explicit`, the model keeps its own books."""
    parameters = inspect.signature(type(network).forward).parameters
    keyword = next((name for name in _CACHE_NAMES if name in parameters and use_cache), None)
    cache, start = transformers.DynamicCache(config=network.config) if explicit else None, 0
    for ids in calls:
        given: dict[str, Any] = {keyword: cache} if keyword else {}
        if explicit:
            given["position_ids"] = torch.arange(start, start + len(ids), device=network.device)[None]
        output = network(input_ids=torch.tensor([ids], device=network.device), use_cache=use_cache, **given)
        cache, start = cache if explicit else cache_of(output), start + len(ids)
        yield output.logits[0]


def cache_of(values: Any) -> Any:
    """The cache among a call's named arguments or outputs."""
    return next((values[name] for name in _CACHE_NAMES if values.get(name) is not None), None)
