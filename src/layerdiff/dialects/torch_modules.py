"""Tensors named after transformers' modules, as its debugger, SGLang's dumper, Polygraphy and plain hooks write."""

import re
from dataclasses import replace

from layerdiff.dialects.translation import Translation, split_columns
from layerdiff.graph.operations import Linear
from layerdiff.models.model import Model
from layerdiff.trace.trace import Named, Record, Trace

DUMPER = r"(?:non_intrusive__|[A-Z]\w+\.)?"
"""What dumpers put before a module's path, and after it."""
SIDE = (
    r"(?:(?P<input>(?:\b|[._])inputs?(?:[._](?:args_)?0|[._](?:kwargs_)?hidden_states)?)"
    r"|(?:\b|[._])outputs?(?:[._]0)?)?"
)
_NAME = re.compile(
    DUMPER
    + r"(?:(?:model|language_model|transformer)\.){0,2}(?:(?:layers|h)\.(?P<layer>[0-9]{1,9})\.?)?(?P<module>.*?)"
    + SIDE
)
_LAST_LAYER = "the last layer's output"
_OUTPUTS = {
    "embed_tokens": "embed",
    "drop": "embed",  # GPT-2's, after the position embedding is added
    "norm": "final_norm",
    "ln_f": "final_norm",
    "lm_head": "logits",
}
_INPUTS = {"embed_tokens": "tokens", "wte": "tokens", "norm": _LAST_LAYER, "ln_f": _LAST_LAYER, "lm_head": "final_norm"}
_LAYER_OUTPUTS = {
    "": "out",
    **dict.fromkeys(("input_layernorm", "ln_1"), "attn_norm"),
    **{f"self_attn.{role}_proj": role for role in "qkv"},
    **{f"self_attn.{role}_norm": f"{role}_norm" for role in "qk"},
    **dict.fromkeys(("self_attn.qkv_proj", "attn.c_attn"), "q+k+v"),
    **dict.fromkeys(("self_attn.o_proj", "self_attn", "attn.c_proj", "attn"), "attn_out"),
    **dict.fromkeys(("post_attention_layernorm", "ln_2"), "ffn_norm"),
    "mlp.gate_proj": "ffn_gate",
    "mlp.gate_up_proj": "ffn_gate+ffn_up",
    **dict.fromkeys(("mlp.up_proj", "mlp.c_fc"), "ffn_up"),
    "mlp.act": "ffn_act",
    **dict.fromkeys(("mlp.down_proj", "mlp.c_proj", "mlp", "block_sparse_moe"), "ffn_out"),
    **dict.fromkeys(("mlp.gate", "block_sparse_moe.gate"), "router"),
}
_LAYER_INPUTS = {
    **dict.fromkeys(("self_attn.o_proj", "attn.c_proj"), "attn"),
    **dict.fromkeys(("post_attention_layernorm", "ln_2"), "attn_residual"),
    **dict.fromkeys(("mlp.down_proj", "mlp.c_proj"), "ffn_act"),
}
# Where each branch is normalised again, as in Gemma, post_attention_layernorm is what its name says.
_POST_NORM_OUTPUTS = _LAYER_OUTPUTS | {
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_POST_NORM_INPUTS = _LAYER_INPUTS | {
    "post_attention_layernorm": "attn_out",
    "pre_feedforward_layernorm": "attn_residual",
}
# Copies of what other records hold, and what is no node: masks, positions, RoPE tables, half of a gated activation.
_REDUNDANT = re.compile(
    r"[._]inputs?\b|_inputs_|rotary_emb|position_ids|act_fn|dropout|\bw[tp]e\b|wte_|wpe_|outputs?[._]"
)


def node_of(name: str, layers: int = 0, fused_residual: bool = False, post_norms: bool = False) -> str | None:
    """`fused_residual`: norms add the residual themselves, so that what enters them is not the stream."""
    if name.endswith("input_ids"):
        return "tokens"
    if name.endswith("_outputs_logits"):
        return "logits"
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    module, entering = match["module"], bool(match["input"])
    if match["layer"] is None:
        node = (_INPUTS if entering else _OUTPUTS).get(module)
        return node if node != _LAST_LAYER else f"layers.{layers - 1}.out" if layers and not fused_residual else None
    outputs, inputs = (_POST_NORM_OUTPUTS, _POST_NORM_INPUTS) if post_norms else (_LAYER_OUTPUTS, _LAYER_INPUTS)
    layer, role = int(match["layer"]), (inputs if entering else outputs).get(module)
    if entering and module in ("", "input_layernorm", "ln_1"):
        layer, role = layer - 1, "out"
    if role is None or (fused_residual and role in ("out", "attn_residual")):
        return None
    return f"layers.{layer}.{role}" if layer >= 0 else "embed"


def name_records(trace: Trace, model: Model | None = None) -> Named:
    """Of the records that hold one node in one call, the first counts."""
    names = [record.name for record in trace.records]
    seen = [int(match["layer"]) for match in map(_NAME.fullmatch, names) if match and match["layer"]]
    layers = model.graph.layers if model else max(seen, default=-1) + 1
    fused_residual = any(re.search(r"layernorm[._]outputs?[._]1$", name) for name in names)
    post_norms = "layers.0.attn_post_norm" in model.graph if model else any("feedforward_l" in name for name in names)
    has_logits = any(node_of(record.name) == "logits" and not _is_head(record) for record in trace.records)
    named: Named = []
    taken: set[tuple[str, int | None]] = set()
    for record in trace.records:
        node = node_of(record.name, layers, fused_residual, post_norms)
        if has_logits and _is_head(record):
            continue  # the model's own logits hold more: they come after any soft cap
        if node is None:
            named += [] if _REDUNDANT.search(record.name) else [(record.name, record)]
        elif (node, record.call) not in taken:
            taken.add((node, record.call))
            named += _parts(node, record, model)
    return named


def translate(trace: Trace, model: Model) -> Translation:
    records, logits = name_records(trace, model), model.graph["logits"]
    head = logits.operation
    if isinstance(head, Linear) and head.cap and any(name == "logits" and _is_head(each) for name, each in records):
        note = "The output of lm_head comes before the soft cap on the logits, so that cap was not checked."
        return Translation(
            records, notes=[note], changes={"logits": replace(logits, operation=replace(head, cap=None))}
        )
    return Translation(records)


def _is_head(record: Record) -> bool:
    return "lm_head" in record.name and node_of(record.name) == "logits"


def _parts(node: str, record: Record, model: Model | None) -> Named:
    """Split the output of a fused projection. With no model, only equal parts can be told."""
    prefix, _, roles = node.rpartition(".")
    if "+" not in roles:
        return [(node, record)]
    names, width = [f"{prefix}.{role}" for role in roles.split("+")], record.shape[-1] if record.shape else 0
    if model and all(name in model.graph for name in names):
        widths = [model.graph[name].width for name in names]
    else:
        widths = [] if "qkv_proj" in record.name else [width // len(names)] * len(names)
    parts = split_columns(record, widths)
    return list(zip(names, parts, strict=True)) if parts else [(record.name, record)]
