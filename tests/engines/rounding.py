"""The ways in which healthy engines differ: where they round, and which conventions they keep."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float8": ml_dtypes.float8_e4m3fn}


def round_to(values, type_name):
    """The nearest values that `type_name` can hold, still as float32."""
    values = np.asarray(values, np.float32)
    if type_name == "float32":
        return values
    if type_name == "truncated_tf32":  # as tensor cores read float32 that nobody converted
        return (np.ascontiguousarray(values, np.float32).view(np.uint32) >> 13 << 13).view(np.float32)
    if type_name == "tf32":  # float32's range with ten bits of mantissa; ties go away from zero, as on the GPU
        return ((values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
    return values.astype(_TYPES[type_name]).astype(np.float32)


@dataclass(frozen=True)
class Rounding:
    working: str = "float32"  # the type of weights and activations
    # "none" rounds every intermediate; "operation" rounds each node once; "kernel" also keeps float32 between the
    # nodes of one kernel, and dumps rounded copies of them.
    fusion: str = "operation"
    cache: str | None = None  # the KV cache's type, where it is not the working type
    tf32: str | None = None  # the type of the operands of products
    summation: str = "blas"  # or "sequential" (float32), or "split_k" or "tiles" (partial sums in the working type)
    wide_residual: bool = False  # the residual stream and the logits stay in float32
    narrow_tables: bool = False  # cos and sin are stored in the working type
    online_softmax: bool = False
    repeated_frequencies: bool = False  # each RoPE angle is the one before times a constant
    quantised_activations: bool = False  # the input of a block-quantised matmul goes through Q8_0


def _sixteen_bit_styles(working):
    return {
        f"{working}_unfused": Rounding(working, fusion="none"),
        f"{working}_per_operation": Rounding(working),
        f"{working}_fused": Rounding(working, fusion="kernel"),
        f"{working}_wide_residual": Rounding(working, wide_residual=True),
        f"{working}_split_k": Rounding(working, summation="split_k"),
        f"{working}_tiles": Rounding(working, summation="tiles"),
        f"{working}_narrow_tables": Rounding(working, fusion="none", narrow_tables=True),
        f"{working}_online_softmax": Rounding(working, fusion="kernel", online_softmax=True),
    }


HEALTHY = {
    "float32": Rounding(),
    "float32_sequential": Rounding(summation="sequential"),  # a Python loop over each sum: for tiny models only
    "float32_float16_cache": Rounding(cache="float16"),
    "float32_bfloat16_cache": Rounding(cache="bfloat16"),
    "float32_tf32": Rounding(tf32="tf32"),
    "float32_truncated_tf32": Rounding(tf32="truncated_tf32"),
    "float32_online_softmax": Rounding(online_softmax=True),
    "float32_repeated_frequencies": Rounding(repeated_frequencies=True),
    **_sixteen_bit_styles("float16"),
    **_sixteen_bit_styles("bfloat16"),
}


@dataclass(frozen=True)
class Conventions:
    """Choices that change the dump but not the model's output."""

    neighbour_pairs: bool = False  # Q and K rows are permuted alike at load, and RoPE pairs (2i, 2i + 1)
    scale_folded_into: str | None = None  # "weights" (of Q, or of its norm), or "q_rope" (just before attention)
    mask_value: float = -np.inf
    dump_masked_scores: bool = False
    padded_vocabulary: bool = False  # the head gets rows of zeros, up to the next multiple of 64


CONVENTIONS = {
    "neighbour_pairs": Conventions(neighbour_pairs=True),
    "scale_in_query_weights": Conventions(scale_folded_into="weights"),
    "scale_in_rotated_query": Conventions(scale_folded_into="q_rope"),
    "masked_scores_infinite": Conventions(dump_masked_scores=True),
    "masked_scores_finite": Conventions(mask_value=-1e4, dump_masked_scores=True),
    "padded_vocabulary": Conventions(padded_vocabulary=True),
}
