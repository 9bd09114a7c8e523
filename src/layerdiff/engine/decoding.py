"""The settings of one generation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.errors import InputError


@dataclass(frozen=True)
class Decoding:
    max_tokens: int = 128
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] = ()
    seed: int | None = 0
    """None draws a new one."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each token's log-probability, and those of this many likeliest ids."""
    score_prompt: bool = False
    """Report them for the prompt's tokens too."""

    def __post_init__(self) -> None:
        for name in ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "logprobs"):
            value, is_share = getattr(self, name) or 0, name.endswith("_p")
            if not 0 <= value < math.inf or (is_share and value > 1):
                allowed = "0 to 1" if is_share else "0 or more"
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give {allowed}.")
        if not all(self.stop_strings):
            raise InputError("--stop is empty. Give some text, or leave it out.")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
