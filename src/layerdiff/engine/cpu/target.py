"""What the CPU that Numba compiles for can do."""

from numba.core.registry import cpu_target

_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(feature[1:] for feature in _features.split(",") if feature.startswith("+"))
X86 = _triple.startswith("x86_64")
ARM = _triple.startswith(("aarch64", "arm64"))

HAS_HALF = ARM or "f16c" in FEATURES
"""Whether it converts float16 by itself."""
WIDE = "avx512bw" in FEATURES
PANEL = 32 if WIDE else 16
"""The rows of a matrix that are stored side by side, one in each lane of a vector. That is two registers on x86."""
LINE = 64
"""Bytes in a cache line."""
