"""Which layers attend within a sliding window."""

from collections.abc import Callable

from layerdiff.models.config import Config


def read_window(config: Config) -> int | None:
    return config.size("sliding_window") if config.get("sliding_window") else None


def read_sliding(config: Config, by_default: Callable[[int], bool]) -> Callable[[int], bool]:
    """Whether a layer slides: as `layer_types` lists it, or else `by_default`."""
    kinds = config.get("layer_types")
    if kinds is None:
        return by_default
    known = isinstance(kinds, list) and all(kind in ("full_attention", "sliding_attention") for kind in kinds)
    if not known or len(kinds) < config.size("num_hidden_layers"):
        raise config.refusal("layer_types")
    return lambda layer: bool(kinds[layer] == "sliding_attention")
