"""llama-orch's names: of its checkpoint logger, and of its numbered GPT-2 checkpoints."""

import math
import re
from dataclasses import replace

import numpy as np

from layerdiff.dialects.by_value import known_run, nearest, place_lone_rows, within_run
from layerdiff.dialects.translation import Translation
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.distance import distance
from layerdiff.trace.trace import Named, Record, Trace

_OUTSIDE_LAYERS = {
    "embedding_input_ids": "tokens",
    "embedding_output": "embed",
    "final_hidden_normed": "final_norm",
    "final_pre_lm_head_hidden": "final_norm",
    "lm_head_logits_top64": "logits",
}
_IN_LAYER = {
    "attn_norm_output": "attn_norm",
    **{f"{role}_pre_rope": role for role in "qkv"},
    **{f"{role}_post_rope": f"{role}_rope" for role in "qk"},
    "ffn_input": "ffn_norm",
    "ffn_output": "ffn_out",
    "output": "out",
    "residual_output": "out",
}
_NUMBERED = {
    "01": "layers.0.attn_norm",
    **{f"02_{role}": f"layers.0.{role}" for role in "qkv"},
    **{f"03_cache_{role}": f"layers.0.{role}_cache" for role in "kv"},
    "04": "layers.0.scores",
    "05": "layers.0.attn_out",
    "06": "layers.0.ffn_out",
    "07": "layers.0.out",
    "08": "logits",
    "09": "logits",
    "10": "next_token",
    "11": "token_probs",
    "12": "next_token",
}
_LAYER = re.compile(r"layer([0-9]{1,9})_(\w+)")
_CHECKPOINT = re.compile(r"checkpoint_(0[23]_\w+|[01][0-9])(?:_\w*)?")


def node_of(name: str) -> str | None:
    if in_layer := _LAYER.fullmatch(name):
        return f"layers.{int(in_layer[1])}.{_IN_LAYER[in_layer[2]]}" if in_layer[2] in _IN_LAYER else None
    numbered = _CHECKPOINT.fullmatch(name)
    return _NUMBERED.get(numbered[1]) if numbered else _OUTSIDE_LAYERS.get(name)


def name_records(trace: Trace) -> Named:
    """Where two names hold one node, the first counts."""
    named: Named = []
    first_names: dict[str, str] = {}
    for record in trace.records:
        node = node_of(record.name) or record.name
        if record.name.startswith("checkpoint_12"):
            record = replace(record, attributes={"generated": True})
        elif first_names.setdefault(node, record.name) != record.name:
            continue
        elif record.name == "lm_head_logits_top64":
            record = replace(record, attributes={"cut": True})
        elif record.attributes.get("sizes_in_either_order"):
            # Rows are longer than there are tokens, and scores are square. With a model, nothing is guessed.
            shape = record.shape
            flipped = shape[0] == shape[1] if len(shape) == 3 and node.endswith("scores") else shape[:1] > shape[-1:]
            record = _reshaped(record, shape[::-1]) if flipped else record
        named.append((node, record))
    return named


def translate(trace: Trace, model: Model) -> Translation:
    return settle(name_records(trace), trace, model)


def settle(named: Named, trace: Trace, model: Model) -> Translation:
    """Decide what the names and shapes leave open."""
    named = [(name, _shaped(record, name, model)) for name, record in named]
    run = known_run(trace, model)
    if run is None:
        return Translation(named)
    notes, chosen = [], {}
    for name, record in named:
        if name not in chosen and re.fullmatch(r"layer[0-9]+_attention_output", name):
            chosen[name] = _attention_node(record, dict(named[::-1]), model, run)
    if unknown := [name for name, node in chosen.items() if node is None]:
        notes.append(f"The values of {unknown[0]} do not show whether it is attn or attn_out. Say which with --names.")
    named = [(node := chosen.get(name) or name, _shaped(record, node, model)) for name, record in named]
    named, beyond = within_run(place_lone_rows(named, model, run), run)
    return Translation(named, notes=notes + beyond)


def _shaped(record: Record, name: str, model: Model) -> Record:
    """The data always has tokens first, in whichever order the sizes were written."""
    if name not in model.graph or "statistics" in record.attributes:
        flat = record.attributes.get("sizes_in_either_order") and not name.startswith("weights.")
        return _reshaped(record, (record.size,)) if flat else record
    node = model.graph[name]
    rows = record.size // node.width if node.width else math.isqrt(record.size // node.heads)
    shape = (rows, node.width) if node.width else (node.heads, rows, rows)
    if not rows or math.prod(shape) != record.size:
        return record
    if record.positions and len(record.positions) == 1:
        record = replace(record, positions=tuple(range(record.positions[0], record.positions[0] + rows)))
    return _reshaped(record, shape) if record.attributes.get("sizes_in_either_order") else record


def _reshaped(record: Record, shape: tuple[int, ...]) -> Record:
    return replace(record, shape=shape, load=lambda: record.load().reshape(shape))


def _attention_node(record: Record, first_records: dict[str, Record], model: Model, run: Run) -> str | None:
    """Its engines log attention's output before the projection, or after it, under one name."""
    layer = f"layers.{int(record.name.removeprefix('layer').partition('_')[0])}"
    names = [f"{layer}.attn", f"{layer}.attn_out"]
    if names[0] not in model.graph or "statistics" in record.attributes:
        return None
    start = record.positions[0] if record.positions else 0
    mixed, values = model.graph[names[0]], first_records.get(f"{layer}.v")
    head = record.ranges()(0, mixed.width // mixed.heads)
    # The first token attends only to itself, so there attention copies V, whatever else is wrong.
    if values and not start and head.any() and distance(head, values.ranges()(0, len(head))) < 0.05:
        return names[0]
    row = record.ranges()(0, min(model.graph[name].width for name in names))[None]
    rows = {min(start, len(run) - 1), int(run.last_rows[0])}
    options = [(name, np.array([each])) for name in names for each in rows]
    index = nearest(model, run, row, options)
    return None if index is None else options[index][0]
