"""Replay on a GPU. The reference operations stay as they are, and get arrays whose values lie on the card."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from layerdiff.capturing.engines import Engine
from layerdiff.engine import cuda
from layerdiff.errors import InputError
from layerdiff.models.model import Model

DEVICES = ("cpu", "cuda")


def replay_place(
    model: Model, device: str | None, engine: Engine | None, cluster: str | None
) -> AbstractContextManager[Model]:
    """Gives the model to replay with. Whatever stands in the way is refused now, before any engine runs."""
    if device != "cuda":
        return nullcontext(model)
    if not (cluster or model.traced):
        return _on_card(model, cuda.find_card())
    if engine and "device" in engine.OPTIONS:
        return nullcontext(model)
    if cluster:
        raise InputError("--cluster and --device cuda both say where to replay. Give one of them.")
    raise InputError(f"transformers is the reference for {model.name}, and replays on the CPU. Leave out --device.")


@contextmanager
def _on_card(model: Model, device: Any) -> Iterator[Model]:
    from layerdiff.card.store import card_store

    with card_store(model, device) as store:
        yield replace(model, files=replace(model.files, store=store))
