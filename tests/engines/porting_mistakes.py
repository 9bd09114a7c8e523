"""Mistakes that are made in porting Gemma, Phi-3, YaRN and mixtures of experts, planted in transformers.

Each changes the config or the modules of a freshly loaded tiny model. A `report` is the GitHub thread of a like one.
"""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

MISTAKES = {}

_ROPE = "q_rope k_rope"
_NORMS = "attn_norm attn_post_norm ffn_norm ffn_post_norm final_norm"


@dataclass(frozen=True)
class Mistake:
    model: str  # a name in tiny_models
    fault: str  # the id that should be named
    roles: tuple[str, ...]  # where it makes error on a full trace
    config: Callable  # gives the settings to change, from the right ones
    patch: Callable  # changes the model; may return a context manager that changes transformers itself
    report: str = ""


@contextmanager
def loaded(folder, dtype="float32", mistake=None):
    import transformers

    settings = json.loads((Path(folder) / "config.json").read_text())
    config = transformers.AutoConfig.for_model(**settings | (mistake.config(settings) if mistake else {}))
    options = {"config": config, "dtype": dtype, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)
    with ExitStack() as stack:
        if mistake and (context := mistake.patch(model)):
            stack.enter_context(context)
        yield model


def _setting(name, model, fault, roles, report="", **changes):
    """A dict is merged into the setting's right value, and a function is applied to it."""

    def merged(right, change):
        if isinstance(change, dict):
            return right | {key: merged(right.get(key), each) for key, each in change.items()}
        return change(right) if callable(change) else change

    def config(settings):
        return merged(settings, changes)

    MISTAKES[name] = Mistake(model, fault, tuple(roles.split()), config, lambda model: None, report)


def _patch(model, fault, roles, report="", **changes):
    def register(patch):
        MISTAKES[patch.__name__] = Mistake(model, fault, tuple(roles.split()), lambda _: changes, patch, report)

    return register


def _modules(model, *endings):
    return [module for name, module in model.named_modules() if name.endswith(endings)]


def _rewrite(modules, function, name="weight"):
    for module in modules:
        getattr(module, name).data = function(getattr(module, name).data).contiguous()


def _wrap(modules, wrapper):
    for module in modules:
        module.forward = lambda *arguments, forward=module.forward: wrapper(forward, *arguments)


# Gemma

_setting(
    "attention_cap_ignored",
    "gemma2",
    "missing_or_extra_op.soft_cap_missing",
    "scores",
    report="sgl-project/sglang/issues/33915",
    attn_logit_softcapping=None,
)
_setting(
    "logit_cap_ignored",
    "gemma2",
    "missing_or_extra_op.soft_cap_missing",
    "logits",
    report="sgl-project/sglang/issues/33915",
    final_logit_softcapping=None,
)
_setting("attention_cap_on_logits", "gemma2", "missing_or_extra_op.soft_cap", "logits", final_logit_softcapping=5.0)
_setting("cap_before_scale", "gemma2", "missing_or_extra_op.soft_cap", "scores", attn_logit_softcapping=5.0 / 8)
_setting(
    "query_scale_from_width",
    "gemma2",
    "scale.constant",
    "scores",
    report="ggml-org/llama.cpp/pull/8444",
    query_pre_attn_scalar=32,
)
_setting(
    "silu_for_gelu",
    "gemma3",
    "activation.other",
    "ffn_act",
    report="huggingface/candle/pull/3747",
    hidden_activation="silu",
)
_setting(
    "exact_gelu",
    "gemma2",
    "activation.other",
    "ffn_act",
    report="google/gemma_pytorch/pull/37",
    hidden_activation="gelu",
)
_setting(
    "window_one_too_wide",
    "gemma2",
    "mask.window",
    "probs",
    report="huggingface/transformers/issues/39408",
    sliding_window=13,
)
_setting("window_on_odd_layers", "gemma2", "mask.layer_kind", "probs", layer_types=lambda kinds: kinds[::-1])
_setting("window_on_every_layer", "gemma2", "mask.layer_kind", "probs", layer_types=["sliding_attention"] * 4)
_setting("window_ignored", "gemma3", "mask.layer_kind", "probs", sliding_window=2048)
_setting(
    "global_base_in_local_layers",
    "gemma3",
    "rope_frequency.layer_kind",
    _ROPE,
    report="huggingface/candle/issues/2891",
    rope_parameters={"sliding_attention": {"rope_theta": 1e6}},
)
_setting(
    "local_layers_scaled",
    "gemma3",
    "rope_frequency.layer_kind",
    _ROPE,
    rope_parameters={"sliding_attention": {"rope_type": "linear", "factor": 8.0}},
)
_setting(
    "linear_scaling_ignored",
    "gemma3",
    "rope_frequency.scaling_ignored",
    _ROPE,
    rope_parameters={"full_attention": {"factor": 1.0}},
)


@_patch("gemma2", "norm.weight_offset", _NORMS)
def one_not_added_to_norms(model):
    _rewrite(_modules(model, "norm"), lambda weight: weight - 1)


@_patch("gemma3", "norm.weight_offset", "final_norm", report="kekzl/imp/pull/1289")
def one_not_added_to_final_norm(model):
    _rewrite([model.model.norm], lambda weight: weight - 1)


@_patch("gemma3", "norm.weight_offset", "q_norm k_norm")
def one_not_added_to_head_norms(model):
    _rewrite(_modules(model, "q_norm", "k_norm"), lambda weight: weight - 1)


@_patch("gemma2", "norm.weight_offset", _NORMS, report="vllm-project/vllm/pull/31464")
def one_added_twice(model):
    _rewrite(_modules(model, "norm"), lambda weight: weight + 1)


@_patch("gemma3", "scale.constant", "embed", report="vllm-project/vllm/pull/35026")
def embedding_not_scaled(model):
    model.model.embed_tokens.embed_scale.fill_(1)


@_patch("gemma2", "precision.embedding_scale", "embed", report="huggingface/transformers/pull/29402")
def embedding_scale_in_bfloat16(model):
    _rewrite([model.model.embed_tokens], lambda scale: scale.bfloat16().to(scale.dtype), "embed_scale")


@_patch("gemma2", "scale.constant", "logits")
def head_uses_scaled_table(model):
    _wrap([model.lm_head], lambda forward, hidden: forward(hidden) * model.config.hidden_size**0.5)


@_patch("gemma2", "missing_or_extra_op.skipped", "attn_post_norm ffn_post_norm")
def post_norms_skipped(model):
    _wrap(_modules(model, "post_attention_layernorm", "post_feedforward_layernorm"), lambda forward, hidden: hidden)


@_patch("gemma2", "weight_source.other_tensor", "ffn_norm")
def ffn_norm_loaded_by_llama_name(model):
    for layer in model.model.layers:
        layer.pre_feedforward_layernorm.weight = layer.post_attention_layernorm.weight


@_patch("gemma2", "missing_or_extra_op.soft_cap_form", "probs")
def cap_after_mask(model):
    def attend(module, query, key, value, mask, scaling, softcap, **_):
        key, value = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
        scores = query @ key.mT * scaling
        probabilities = (softcap * ((scores + mask) / softcap).tanh()).softmax(-1)
        return (probabilities @ value).transpose(1, 2).contiguous(), probabilities

    # With a window, the keys that a query should not see depend on what the cache has dropped.
    return mock.patch.object(sys.modules[type(model).__module__], "eager_attention_forward", attend)


# Phi-3, LongRoPE and YaRN

_setting(
    "long_factors_never_used",
    "phi3_long",
    "rope_frequency.long_factors",
    _ROPE,
    rope_parameters=lambda rope: rope | {"long_factor": rope["short_factor"]},
)
_setting(
    "long_factors_always_used",
    "phi3_long",
    "rope_frequency.long_factors",
    _ROPE,
    rope_parameters=lambda rope: rope | {"short_factor": rope["long_factor"]},
)
_setting(
    "factors_ignored",
    "phi3_long",
    "rope_frequency.scaling_ignored",
    _ROPE,
    report="ikawrakow/ik_llama.cpp/pull/2291",
    rope_parameters={"short_factor": [1.0] * 12, "long_factor": [1.0] * 12},
)
_setting(
    "long_attention_factor_missing",
    "phi3_long",
    "scale.attention_factor",
    _ROPE,
    rope_parameters={"attention_factor": 1.0},
)
_setting(
    "yarn_attention_factor_missing",
    "yarn",
    "scale.attention_factor",
    _ROPE,
    report="onnxruntime/mobius/pull/548",
    rope_parameters={"attention_factor": 1.0},
)
_setting("yarn_ignored", "yarn", "rope_frequency.scaling_ignored", _ROPE, rope_parameters={"factor": 1.0})
_setting(
    "yarn_as_linear",
    "yarn",
    "rope_frequency.bands",
    _ROPE,
    rope_parameters=lambda rope: {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
)


@_patch("phi3", "weight_layout.fused_split", "ffn_gate ffn_up")
def gate_and_up_swapped(model):
    _rewrite(_modules(model, "gate_up_proj"), lambda weight: weight.roll(len(weight) // 2, 0))


@_patch("phi3", "weight_layout.fused_split", "q k v", report="sgl-project/sglang/issues/24321")
def qkv_taken_as_interleaved_by_rank(model):
    import torch

    def split(weight):
        ranks = [rank.split([64, 32, 32]) for rank in weight.chunk(2)]
        return torch.cat([part for parts in zip(*ranks, strict=True) for part in parts])

    _rewrite(_modules(model, "qkv_proj"), split)


# Experts

_setting("weights_not_renormalised", "qwen3_moe", "routing.renormalising", "expert_weights", norm_topk_prob=False)
_setting(
    "softmax_after_top_k",
    "qwen3_moe_plain",
    "routing.renormalising",
    "expert_weights",
    report="lablup/mlxcel/pull/391",
    norm_topk_prob=True,
)
_setting("two_experts_for_four", "qwen3_moe", "routing.count", "experts", num_experts_per_tok=2)
_setting("three_experts_for_two", "mixtral", "routing.count", "experts", num_experts_per_tok=3)
_setting("gelu_in_experts", "mixtral", "activation.other", "ffn_out", hidden_act="gelu")


def _route(model, function):
    """`function` gives other weights and ids, from the logits and the right weights and ids."""

    def route(forward, hidden):
        logits, weights, ids = forward(hidden)
        return logits, *function(logits, weights, ids)

    _wrap(_modules(model, "mlp.gate"), route)


@_patch("qwen3_moe", "routing.score", "expert_weights", report="MetaX-MACA/vLLM-metax/issues/270")
def sigmoid_for_softmax(model):
    def weigh(logits, weights, ids):
        scores = logits.sigmoid().gather(-1, ids)
        return scores / scores.sum(-1, keepdim=True), ids

    _route(model, weigh)


@_patch("mixtral", "routing.score", "expert_weights")
def softmax_before_and_after_top_k(model):
    _route(model, lambda logits, weights, ids: (logits.softmax(-1).gather(-1, ids).softmax(-1), ids))


@_patch("qwen3_moe", "routing.weights", "expert_weights")
def ids_sorted_without_weights(model):
    _route(model, lambda logits, weights, ids: (weights, ids.sort().values))


@_patch("mixtral", "routing.selection", "experts")
def sorted_ascending(model):
    def choose(logits, weights, ids):
        values, ids = logits.topk(2, largest=False)
        return values.softmax(-1), ids

    _route(model, choose)


def _reorder_experts(model, order, layers=slice(None)):
    for name in ("gate_up_proj", "down_proj"):
        _rewrite(_modules(model, "mlp.experts")[layers], lambda stack: stack[order], name)


@_patch("qwen3_moe", "routing.wrong_expert", "ffn_out")
def experts_loaded_in_order_of_name(model):
    _reorder_experts(model, sorted(range(16), key=str))


@_patch("mixtral", "routing.wrong_expert", "ffn_out")
def two_experts_swapped_in_layer_2(model):
    _reorder_experts(model, [0, 1, 5, 3, 4, 2, 6, 7], slice(2, 3))


@_patch("qwen3_moe", "routing.combining", "ffn_out")
def other_rank_not_summed(model):
    _wrap(
        _modules(model, "mlp.experts"), lambda forward, hidden, ids, weights: forward(hidden, ids, weights * (ids < 8))
    )


@_patch("mixtral", "routing.combining", "ffn_out")
def results_assigned_not_added(model):
    def assigned(forward, hidden, ids, weights):
        return forward(hidden, ids, weights * (ids == ids.amax(-1, keepdim=True)))

    _wrap(_modules(model, "mlp.experts"), assigned)


@_patch("mixtral", "wiring.gate_and_up", "ffn_out")
def w1_and_w3_swapped(model):
    _rewrite(_modules(model, "mlp.experts"), lambda stack: stack.roll(stack.shape[1] // 2, 1), "gate_up_proj")


@_patch("qwen3_moe", "weight_layout.transposed", "ffn_out")
def down_projections_read_in_out(model):
    _rewrite(_modules(model, "mlp.experts"), lambda stack: stack.reshape(stack.mT.shape).mT, "down_proj")


@_patch("qwen3_moe_plain", "weight_layout.transposed", "ffn_out")
def dense_down_projection_read_in_out(model):
    _rewrite(_modules(model, "down_proj"), lambda weight: weight.reshape(weight.T.shape).T)


@_patch("mixtral", "scale.constant", "ffn_out", report="vllm-project/vllm/pull/49366")
def experts_reduced_twice(model):
    _wrap(_modules(model, "mlp.experts"), lambda forward, *arguments: 2 * forward(*arguments))
