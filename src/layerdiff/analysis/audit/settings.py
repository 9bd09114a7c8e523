"""Compares two configs by the graphs that they give, so that only what changes the maths counts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.analysis.audit.findings import file_finding, read_off
from layerdiff.faults.layer_kinds import local_layers
from layerdiff.finding import Finding
from layerdiff.graph.attention import Scores, Softmax
from layerdiff.graph.black_box import Scale
from layerdiff.graph.experts import Choose, Experts, Weigh
from layerdiff.graph.node import Node, Operation
from layerdiff.graph.operations import Activation, Embed, Linear, Norm
from layerdiff.graph.rope import Rope
from layerdiff.models.model import Model
from layerdiff.report.text import shortened

_FLOAT32_SLACK = 1e-5  # GGUF holds settings as float32, and converters derive some in it


@dataclass(frozen=True)
class _Setting:
    label: str
    fault: str
    parameter: str
    gguf_key: str
    config_key: str


_LAYERS = _Setting("number of layers", "missing_or_extra_op.layers", "layers", "block_count", "num_hidden_layers")
_WIDTH = _Setting("hidden size", "weight_layout.width", "width", "embedding_length", "hidden_size")
_INNER = _Setting("feed-forward width", "weight_layout.width", "width", "feed_forward_length", "intermediate_size")
_EPSILON = _Setting("norms' epsilon", "norm.epsilon", "epsilon", "attention.layer_norm_rms_epsilon", "rms_norm_eps")
_CENTRED_EPSILON = _Setting(
    "norms' epsilon", "norm.epsilon", "epsilon", "attention.layer_norm_epsilon", "layer_norm_epsilon"
)
_BASE = _Setting("RoPE base", "rope_frequency.base", "base", "rope.freq_base", "rope_theta")
_DIVISORS = _Setting("RoPE scaling", "rope_frequency.scaling", "divisors", "rope.scaling.factor", "rope_scaling")
_HEADS = _Setting("number of heads", "head_mapping.other", "heads", "attention.head_count", "num_attention_heads")
_KV_HEADS = _Setting(
    "number of KV heads", "head_mapping.other", "kv_heads", "attention.head_count_kv", "num_key_value_heads"
)
_HEAD_SIZE = _Setting("head size", "head_mapping.other", "head_size", "attention.key_length", "head_dim")
_SCALE = _Setting("score scale, in 1/√head size,", "scale.constant", "scale", "", "the score scale")
_WINDOW = _Setting("attention window", "mask.window", "window", "attention.sliding_window", "sliding_window")
_ACTIVATION = _Setting("activation", "activation.other", "function", "", "hidden_act")
_LOCAL_BASE = _Setting(
    "local layers' RoPE base", "rope_frequency.base", "base", "rope.freq_base_swa", "rope_local_base_freq"
)
_LONG_DIVISORS = _Setting("RoPE scaling for long input", "rope_frequency.long_factors", "divisors", "", "long_factor")
_SHORT_LENGTH = _Setting(
    "longest input with the short RoPE factors",
    "rope_frequency.long_factors",
    "length",
    "rope.scaling.original_context_length",
    "original_max_position_embeddings",
)
_MAGNITUDE = _Setting(
    "RoPE attention factor", "scale.attention_factor", "factor", "rope.scaling.attn_factor", "attention_factor"
)
_ROTATED = _Setting(
    "share of each head that turns",
    "rope_frequency.rotated_width",
    "share",
    "rope.dimension_count",
    "partial_rotary_factor",
)
_EMBEDDING_SCALE = _Setting("embedding's scale", "scale.constant", "factor", "", "model_type")
_FACTOR = _Setting("constant factor", "scale.constant", "factor", "", "its multiplier")
_SCORE_CAP = _Setting(
    "scores' soft cap", "missing_or_extra_op.soft_cap", "cap", "attn_logit_softcapping", "attn_logit_softcapping"
)
_LOGIT_CAP = _Setting(
    "logits' soft cap", "missing_or_extra_op.soft_cap", "cap", "final_logit_softcapping", "final_logit_softcapping"
)
_EXPERTS = _Setting("number of experts", "routing.selection", "experts", "expert_count", "num_local_experts")
_CHOSEN = _Setting(
    "number of experts for each token", "routing.count", "count", "expert_used_count", "num_experts_per_tok"
)
_RENORMALISED = _Setting(
    "renormalising of the experts' weights", "routing.renormalising", "renormalised", "", "norm_topk_prob"
)


def compare_settings(converted: Model, original: Model, traced_length: int | None) -> list[Finding]:
    """`traced_length` is the most tokens for which both graphs hold, if either is traced."""
    differences: dict[tuple[_Setting, Any, Any], list[str]] = defaultdict(list)
    if converted.graph.layers != original.graph.layers:
        differences[_LAYERS, converted.graph.layers, original.graph.layers] = []
    context = traced_length or original.files.config.get("max_position_embeddings")
    bases = {node.operation.base for node in original.graph if isinstance(node.operation, Rope)}
    local = local_layers(original.graph) if len(bases) > 1 else []
    for node in original.graph:
        if node.name in converted.graph:
            is_local = node.layer is not None and node.layer < len(local) and local[node.layer]
            found = dict(_settings(converted.graph[node.name], context, is_local))
            if _turn_alike(converted.graph[node.name].operation, node.operation):
                found = {key: value for key, value in found.items() if key not in (_BASE, _LOCAL_BASE, _DIVISORS)}
            for setting, needed in _settings(node, context, is_local):
                if setting in found and not _same(found[setting], needed):
                    differences[setting, found[setting], needed].append(node.name)
    findings = [_finding(converted, *key, nodes) for key, nodes in differences.items()]
    return findings if traced_length else findings + _other_operations(converted, original)


def _turn_alike(found: Operation, needed: Operation) -> bool:
    """A base and its divisors can give the same frequencies in many ways, and a traced RoPE has a fitted base."""
    if not (isinstance(found, Rope) and isinstance(needed, Rope)) or found.rotated != needed.rotated:
        return False
    return _same(found.frequencies, needed.frequencies)


def _settings(node: Node, context: Any, is_local: bool) -> Iterator[tuple[_Setting, Any]]:
    """RoPE's pairing is not here: it is right if the rows of Q and K are in its order, which the weights show."""
    operation = node.operation
    if isinstance(operation, Embed):
        yield _WIDTH, node.width
        yield _EMBEDDING_SCALE, "√width" if _same(operation.scale, node.width**0.5) else operation.scale
    elif isinstance(operation, Linear) and node.role == "logits":
        yield _LOGIT_CAP, operation.cap or "none"
    elif isinstance(operation, Norm):
        yield _CENTRED_EPSILON if operation.centred else _EPSILON, operation.epsilon
    elif isinstance(operation, Rope):
        yield _LOCAL_BASE if is_local else _BASE, operation.base
        yield _DIVISORS, operation.divisors if len(set(operation.divisors)) > 1 else operation.divisors[0]
        yield _ROTATED, operation.rotated / operation.head_size
        yield _MAGNITUDE, operation.magnitude
        yield _LONG_DIVISORS, operation.long_divisors or "none"
        if operation.long_divisors:
            yield _SHORT_LENGTH, operation.short_length
    elif isinstance(operation, Scores):
        yield _HEADS, len(operation.head_map)
        yield _KV_HEADS, len(set(operation.head_map))
        yield _HEAD_SIZE, operation.head_size
        yield _SCALE, operation.scale * operation.head_size**0.5
        yield _SCORE_CAP, operation.cap or "none"
    elif isinstance(operation, Softmax):
        unreachable = isinstance(context, int) and (operation.window or 0) >= context
        yield _WINDOW, "unlimited" if unreachable or not operation.window else operation.window
    elif isinstance(operation, Activation):
        yield _INNER, node.width
        yield _ACTIVATION, operation.function
    elif isinstance(operation, Scale):
        yield _FACTOR, operation.factor
    elif isinstance(operation, Choose):
        yield _EXPERTS, node.width
        yield _CHOSEN, operation.count
    elif isinstance(operation, Weigh):
        yield _RENORMALISED, "on" if operation.renormalised else "off"
    elif isinstance(operation, Experts) and isinstance(activation := operation.experts[0].activation, Activation):
        yield _ACTIVATION, activation.function


def _same(found: Any, needed: Any) -> bool:
    if isinstance(found, str | int) or isinstance(needed, str | int):
        return bool(found == needed)
    if np.ndim(found) and np.ndim(needed) and len(found) != len(needed):
        return True  # the head size differs, which is a finding of its own
    return bool(np.allclose(found, needed, rtol=_FLOAT32_SLACK, atol=0))


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"from {value[0]:g} to {value[-1]:g} over the pairs"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _finding(converted: Model, setting: _Setting, found: Any, needed: Any, nodes: list[str]) -> Finding:
    architecture = converted.files.config.get("model_type")
    key = setting.config_key
    if converted.files.is_gguf:
        key = setting.gguf_key and f"{architecture}.{setting.gguf_key}"
    if setting in (_DIVISORS, _LONG_DIVISORS) and converted.files.is_gguf and tuple in (type(found), type(needed)):
        fix = "convert the model again, so that the file holds the original's factor for each pair"
    elif key:
        change = (
            "as the original has it"
            if setting in (_DIVISORS, _LONG_DIVISORS, _SCALE, _ROTATED, _EMBEDDING_SCALE, _FACTOR, _RENORMALISED)
            else f"to {_shown(needed)}"
        )
        fix = f"set {key} {change}, or convert the model again"
    else:
        fix = f"GGUF's architecture {architecture} cannot express this: convert to one that can"
    does, needs = f"the {setting.label} is {_shown(found)}", _shown(needed)
    value = float(_shown(found)) if isinstance(found, float) else found
    fault = "rope_frequency.scaling_ignored" if setting is _DIVISORS and found == 1 else setting.fault
    cause = read_off(fault, does, needs, fix, **{setting.parameter: value, "original": needed})
    return file_finding(f"In the file, {does}; in the original, {needs}", cause, nodes, converted.graph.layers)


def _other_operations(converted: Model, original: Model) -> list[Finding]:
    """A file that names another architecture gets other operations."""
    findings = []
    layers = min(converted.graph.layers, original.graph.layers)
    for having, lacking, word, fault in (
        (original, converted, "lacks", "skipped"),
        (converted, original, "adds", "extra"),
    ):
        nodes = [node for node in having.graph if node.name not in lacking.graph and (node.layer or 0) < layers]
        if nodes:
            does = f"{word} {shortened((node.role for node in nodes), 6)}"
            needs = f"the operations of {original.files.config.get('model_type')}"
            cause = read_off(f"missing_or_extra_op.{fault}", does, needs, "convert it as the original's architecture")
            title = f"The file's architecture, {converted.files.config.get('model_type')}, {does}"
            findings.append(file_finding(title, cause, [node.name for node in nodes], layers))
    return findings
