"""Facts about RoPE that both the engine and the GGUF converter need."""

import numpy as np


def neighbour_order(rows, head_size):
    """[rows] indices that put the two halves of each head side by side: 0, d/2, 1, d/2 + 1, and so on."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def llama3_divisors(frequencies, scaling):
    """[pairs] numbers by which Llama 3 divides its [pairs] frequencies: 1 for fast bands, `factor` for slow ones."""
    turns = scaling["original_max_position_embeddings"] * frequencies.astype(np.float64) / (2 * np.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    blend = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / ((1 - blend) / scaling["factor"] + blend)).astype(np.float32)
