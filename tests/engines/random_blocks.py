"""Random contents for any GGUF type. The gguf package can read the K types, but not write them."""

import gguf
import numpy as np

# Where a block holds its float16 factors, and their size for weights of about 0.03.
_FACTORS = {"Q4_K": {0: 1e-4, 2: 7e-4}, "Q5_K": {0: 5e-5, 2: 7e-4}, "Q6_K": {208: 2e-5}}
_quantise = gguf.quantize


def encode(values, stored_type):
    """As `gguf.quantize`, but a K type gets random codes and scales in place of the values."""
    if stored_type.name not in _FACTORS:
        return _quantise(values, stored_type)
    random, (block, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[stored_type]
    blocks = random.integers(256, size=(values.size // block, size), dtype=np.uint8)
    for offset, factor in _FACTORS[stored_type.name].items():
        factors = random.uniform(factor / 2, factor * 1.5, (len(blocks), 1))
        blocks[:, offset : offset + 2] = factors.astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)
