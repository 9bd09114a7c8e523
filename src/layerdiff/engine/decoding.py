"""The settings of one generation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from layerdiff.errors import InputError
from layerdiff.numerics.sampling import Filters


@dataclass(frozen=True, kw_only=True)
class Decoding(Filters):
    temperature: float = 0.0
    """0 is greedy."""
    max_tokens: int = 128
    stop: str | Sequence[str] = ()
    seed: int | None = 0
    """None draws a new one."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each token's log-probability, and those of this many likeliest ids."""
    score_prompt: bool = False
    """Report them for the prompt's tokens too."""

    def __post_init__(self) -> None:
        for name in (*vars(self.filters), "max_tokens", "seed", "logprobs"):
            value, is_share = getattr(self, name) or 0, name.endswith("_p")
            if not 0 <= value < math.inf or (is_share and value > 1):
                allowed = "0 to 1" if is_share else "0 or more"
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give {allowed}.")
        if not all(self.stop_strings):
            raise InputError("--stop is empty. Give some text, or leave it out.")

    @property
    def filters(self) -> Filters:
        """Without the rest, since a GPU keeps a compiled graph for each distinct value."""
        return Filters(**{each.name: getattr(self, each.name) for each in fields(Filters)})

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
