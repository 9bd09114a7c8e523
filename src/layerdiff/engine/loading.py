"""Loads a model onto a backend, with any fault that was asked for."""

from layerdiff import limits
from layerdiff.capturing.options import check_threads
from layerdiff.engine.backend import Backend, Settings, load_backend
from layerdiff.engine.planting import plant
from layerdiff.errors import InputError
from layerdiff.graph.rope import Rope
from layerdiff.models.model import Model

_DEFAULT_CONTEXT = 8192
_CHUNK, _GPU_CHUNK = 128, 512


def prepare(
    model: Model,
    *,
    context: int | None = None,
    rows: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    fault: str | None = None,
) -> tuple[Backend, str]:
    """The backend, and the planted fault in words. `rows` is the length of the longest forward call."""
    if model.traced:
        raise InputError(
            f"The built-in engine runs built-in graphs, and there is none for {model.name}. Use --engine transformers."
        )
    values = model.files.config.values
    trained = model.longest_input or values.get("max_position_embeddings")
    trained = trained if isinstance(trained, int) and trained > 0 else _DEFAULT_CONTEXT
    context = min(trained, _DEFAULT_CONTEXT) if context is None else context
    # RoPE runs on past what a model was trained for, which a test of an engine may want.
    most = model.longest_input or limits.TOKENS.most
    if not 1 <= context <= most:
        raise InputError(f"--context is {context:,}. Give 1 to {most:,} for this model.")
    check_threads(threads)
    # LongRoPE picks its frequencies by where a call ends, so there chunks would change the result.
    whole = any(isinstance(node.operation, Rope) and node.operation.long_divisors for node in model.graph)
    model, planted = plant(model, fault) if fault is not None else (model, "")
    chunk = context if whole else _GPU_CHUNK if device == "cuda" else _CHUNK
    return load_backend(model, Settings(context, rows or chunk, threads), device), planted
