"""The settings of the engines that layerdiff can run."""

from dataclasses import dataclass, fields
from pathlib import Path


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

    def given(self) -> list[str]:
        """The names of the fields that differ from their default."""
        return [each.name for each in fields(self) if getattr(self, each.name) != each.default]
