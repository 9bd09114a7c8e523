"""What generation, capture and the server need from a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module

from layerdiff.engine.sampler import Choice, Sampler
from layerdiff.errors import InputError
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.numerics.precision import Precision

DEVICES = ("cpu", "cuda")
"""Each is a package beside this module, with a function `load(model, settings)`."""

Observer = Callable[[str, Array], None]
"""Takes a node's name and its values for the last tokens of the call. They are valid only until it returns."""


@dataclass(frozen=True)
class Settings:
    context: int
    """The most tokens in a sequence."""
    rows: int = 128
    """The most tokens in a forward call."""
    threads: int | None = None

    def check_call(self, start: int, count: int, outputs: int) -> None:
        """Kernels check no bounds."""
        if not (0 <= outputs <= count and 0 < count <= self.rows and 0 <= start <= self.context - count):
            raise ValueError(f"{count} tokens from position {start}, with {outputs} outputs, do not fit {self}")


class Backend(ABC):
    """One model with one KV cache. It serves one thread at a time."""

    precision: Precision
    """Where it rounds, which its traces declare."""
    device_bytes = 0
    """The memory that it holds on an accelerator."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def forward(self, start: int, tokens: Sequence[int], outputs: int, observer: Observer | None = None) -> Array:
        """Run the tokens from position `start`, forgetting any later ones. Gives the logits of the last `outputs`.

        The logits `[outputs, vocabulary]` are valid until the next call. `observer` gets what each kernel wrote.
        """

    def decode(self, start: int, tokens: Sequence[int], sampler: Sampler) -> Iterator[Choice]:
        """Run the last call of a prompt, and go on until the context is full. A device may sample by itself here."""
        while start + len(tokens) <= self.settings.context:
            choice = sampler.choose(self.forward(start, tokens, 1)[0])
            yield choice
            start, tokens = start + len(tokens), [choice.id]


def load_backend(model: Model, settings: Settings, device: str | None = None) -> Backend:
    device = device or DEVICES[0]
    if device not in DEVICES:
        raise InputError(f"The built-in engine has no device {device!r}. Use {' or '.join(DEVICES)}.")
    load: Callable[[Model, Settings], Backend] = import_module(f"{__package__}.{device}").load
    return load(model, settings)
