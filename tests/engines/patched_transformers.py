"""Faults to plant in transformers: in its code, or in a loaded model's weights and modules.

    with PATCHES["kv_heads_tiled"].applied(model):
        logits = model(ids).logits

The model needs eager attention and three layers or more. Every fault shows on a prefill of over 20 tokens followed by
decode steps. Faults replace a module's `forward` instead of hooking it, so a capture's hooks see what they really did.
Those in transformers' own code hold for every model in the process until the context ends.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

from engines.rotary import neighbour_order

PATCHES = {}

_ROTARY = "llama qwen2 qwen3"
_ALL = f"{_ROTARY} gpt2"
_ROPE = "q_rope k_rope"


@dataclass(frozen=True)
class Patch:
    name: str
    kind: str
    also: tuple[str, ...]  # other kinds with exactly the same maths
    roles: tuple[str, ...]  # where it makes error on a full trace
    model_types: tuple[str, ...]
    layers: tuple[int, ...] | None  # None for all
    changes: Callable  # from a model to context managers, each of which makes one change

    @contextmanager
    def applied(self, model):
        """Plant the fault in `model`, and restore everything on exit."""
        if model.config.model_type not in self.model_types:
            raise ValueError(f"{self.name} does not apply to {model.config.model_type}")
        with ExitStack() as stack:
            for change in self.changes(model):
                stack.enter_context(change)
            yield model


def _patch(kind, roles, model_types, *, also="", layers=None):
    """Register the decorated generator under its own name. Lists are names between spaces."""

    def register(changes):
        name = changes.__name__
        PATCHES[name] = Patch(
            name, kind, tuple(also.split()), tuple(roles.split()), tuple(model_types.split()), layers, changes
        )
        return changes

    return register


@contextmanager
def _holding(tensor, values):
    """Swap the storage instead of writing to it: it may be shared, or mapped from the model's file."""
    original, tensor.data = tensor.data, values.detach()
    try:
        yield
    finally:
        tensor.data = original


def _wrapped(owner, name, wrapper):
    """Send calls of a function to `wrapper`, with the original as the first argument."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


def _is_gpt2(model):
    return model.config.model_type == "gpt2"


def _layers(model):
    return model.transformer.h if _is_gpt2(model) else model.model.layers


def _parts(model, rotary_path, gpt2_path):
    """One module of each layer."""
    return [layer.get_submodule(gpt2_path if _is_gpt2(model) else rotary_path) for layer in _layers(model)]


def _source(model):
    """The Python module that defines the model's architecture."""
    return sys.modules[type(model).__module__]


@_patch("weight_layout", "k", _ROTARY)
def key_rows_permuted_alone(model):
    for layer in _layers(model):
        weight = layer.self_attn.k_proj.weight
        yield _holding(weight, weight[neighbour_order(len(weight), layer.self_attn.head_dim)])


@_patch("weight_source", "ffn_up", _ALL, layers=(1,))
def layer_1_has_up_weight_of_layer_2(model):
    projections = _parts(model, "mlp.up_proj", "mlp.c_fc")
    yield _holding(projections[1].weight, projections[2].weight)


@_patch("bias", "q", "qwen2 gpt2")
def query_bias_doubled(model):
    for projection in _parts(model, "self_attn.q_proj", "attn.c_attn"):
        bias = projection.bias.detach().clone()
        bias[: model.config.hidden_size if _is_gpt2(model) else None] *= 2  # GPT-2 fuses Q, K and V
        yield _holding(projection.bias, bias)


@_patch("scale", "scores", _ALL)
def score_scale_without_root(model):
    for attention in _parts(model, "self_attn", "attn"):
        yield mock.patch.object(attention, "scaling", 1 / attention.head_dim)


@_patch("norm", "ffn_norm", _ALL)
def ffn_norm_weight_plus_one(model):
    for norm in _parts(model, "post_attention_layernorm", "ln_2"):
        yield _holding(norm.weight, norm.weight + 1)


@_patch("rope_pairing", _ROPE, _ROTARY)
def rotate_half_negates_wrong_half(model):
    yield _wrapped(_source(model), "rotate_half", lambda rotate_half, heads: -rotate_half(heads))


@_patch("rope_frequency", _ROPE, _ROTARY)
def rope_base_five_times(model):
    frequencies = model.model.rotary_emb.inv_freq
    pairs = len(frequencies)
    factors = frequencies.new_tensor([5 ** (-pair / pairs) for pair in range(pairs)])
    yield _holding(frequencies, frequencies * factors)


@_patch("position", _ROPE, _ROTARY)
def position_one_behind_in_decode(model):
    def tables(forward, hidden, position_ids):
        is_decode = position_ids.shape[-1] == 1
        return forward(hidden, (position_ids - 1).clamp(min=0) if is_decode else position_ids)

    yield _wrapped(model.model.rotary_emb, "forward", tables)


@_patch("head_mapping", "scores attn", _ROTARY)
def kv_heads_tiled(model):
    """It shows only where several KV heads each serve several query heads."""
    yield mock.patch.object(_source(model), "repeat_kv", lambda heads, copies: heads.repeat(1, copies, 1, 1))


@_patch("mask", "probs", _ALL)
def window_of_20(model):
    import torch

    def attend(forward, *arguments, attention_mask, **options):
        queries, keys = attention_mask.shape[-2:]
        too_old = torch.ones_like(attention_mask, dtype=torch.bool).tril(keys - queries - 20)
        narrowed = attention_mask.masked_fill(too_old, torch.finfo(attention_mask.dtype).min)
        return forward(*arguments, attention_mask=narrowed, **options)

    for attention in _parts(model, "self_attn", "attn"):
        yield _wrapped(attention, "forward", attend)


@_patch("cache", "v_cache", _ALL)
def decoded_values_cached_as_zeros(model):
    from transformers.cache_utils import DynamicLayer

    def update(original, cache, keys, values, *arguments, **options):
        is_decode = values.shape[-2] == 1 and cache.get_seq_length() > 0
        return original(cache, keys, values.new_zeros(values.shape) if is_decode else values, *arguments, **options)

    yield _wrapped(DynamicLayer, "update", update)


@_patch("activation", "ffn_act", _ALL)
def relu_activation(model):
    for activation in _parts(model, "mlp.act_fn", "mlp.act"):
        yield mock.patch.object(activation, "forward", lambda values: values.relu())


@_patch("kernel", "attn_out", _ALL)
def output_sum_drops_last_tile(model):
    def project(forward, inputs):
        summed = inputs.clone()
        summed[..., -16:] = 0
        return forward(summed)

    for projection in _parts(model, "self_attn.o_proj", "attn.c_proj"):
        yield _wrapped(projection, "forward", project)


@_patch("missing_or_extra_op", "attn_norm", _ALL, also="norm", layers=(2,))
def attention_norm_twice_in_layer_2(model):
    norm = _parts(model, "input_layernorm", "ln_1")[2]
    yield _wrapped(norm, "forward", lambda forward, hidden: forward(forward(hidden)))
