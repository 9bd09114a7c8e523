"""The settings of the engines that layerdiff can run."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from layerdiff.errors import InputError
from layerdiff.untrusted import user_path

_MOST_THREADS = 256


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"--threads is {threads}. Give 1 to {_MOST_THREADS}.")


def usable_cores() -> int:
    """Within this process's affinity and its container's quota. Threads that spin must not outnumber them."""
    from loky import cpu_count

    return int(cpu_count())


@dataclass(frozen=True)
class EngineOptions:
    """None leaves a setting to the engine. Each engine's module lists the fields that it takes in `OPTIONS`."""

    dtype: str | None = None
    attention: str | None = None
    device: str | None = None
    cache: bool = True
    llama_cpp: Path | None = None
    flash_attention: bool | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    gpu_layers: int | None = None
    threads: int | None = None
    batch_size: int | None = None
    onnx: Path | None = None
    fault: str | None = None

    def __post_init__(self) -> None:
        check_threads(self.threads)
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"--batch-size is {self.batch_size}. Give 1 or more.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        names = [each.name for each in fields(cls)]
        if unknown := sorted(keywords.keys() - names):
            raise InputError(f"Unknown argument {unknown[0]!r}. An engine's settings are: {', '.join(names)}.")
        values = dict(keywords)
        values |= {name: user_path(values[name]) for name in ("llama_cpp", "onnx") if values.get(name)}
        return cls(**values)

    def given(self) -> list[str]:
        """The names of the fields that differ from their default."""
        return [each.name for each in fields(self) if getattr(self, each.name) != each.default]
