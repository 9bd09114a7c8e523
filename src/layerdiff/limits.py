"""How much layerdiff takes of what others wrote. docs/limits.md compares each limit with real inputs."""

from dataclasses import dataclass

from layerdiff.errors import InputError

_DAMAGED = "The file is probably damaged: write or download it again."


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    advice: str = _DAMAGED

    def check(self, count: float, origin: object) -> None:
        if count > self.most:
            raise InputError(f"{origin} has {count:,} {self.unit}, and the limit is {self.most:,}. {self.advice}")


TOKENS = Limit(1 << 18, "tokens", "Use a shorter input.")
RECORDS = Limit(4_000_000, "tensors", "Record fewer tensors, or a shorter input.")
AXES = Limit(8, "axes in one tensor")
LINES = Limit(5_000_000, "lines", "Keep only the start of the run.")
LOG_BYTES = Limit(1 << 28, "bytes of text", "Keep only the lines of values, or write an .npz file.")
JSON_TRACE_BYTES = Limit(1 << 30, "bytes of JSON", "Record fewer tensors, or a shorter input.")
HEADER_BYTES = Limit(100_000_000, "bytes of metadata")
HEADER_VALUES = Limit(10_000_000, "values of metadata")
GGUF_ENTRIES = Limit(100_000, "keys or tensors")
LAYERS = Limit(1024, "layers", "Correct the config.")
CLASSES = Limit(100_000, "experts or labels", "Correct the config.")
NESTING = Limit(32, "levels of nesting")

USUAL_EXPANSION = 100
"""Real values pack to a half or so. Only constants, such as an empty cache, pack to less than one part in this."""
_UNPACKED = "Save it without compression, and without views that repeat values."
EXPANDED_TENSOR = Limit(1 << 28, f"bytes in a tensor that is packed over {USUAL_EXPANSION} to 1", _UNPACKED)
EXPANDED_FILE = Limit(1 << 30, f"bytes beyond {USUAL_EXPANSION} times its size once unpacked", _UNPACKED)
