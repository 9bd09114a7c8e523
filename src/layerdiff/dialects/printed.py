"""Labels in logs: node names, llama-orch's checkpoints, module names, and a few everyday phrases."""

import re

import numpy as np

from layerdiff.dialects import llama_orch, torch_modules
from layerdiff.dialects.by_value import known_run, nearest
from layerdiff.dialects.translation import Translation
from layerdiff.models.model import Model
from layerdiff.trace.node_names import execution_key
from layerdiff.trace.trace import Named, Record, Trace

_CHECKPOINT_DEPTH = 24
_CHECKPOINTS = {"C0": "embed", "C1": "layers.0.out", "C24": "final_norm", "C25": "logits"} | {
    f"C{layer}": f"layers.{layer}.out" for layer in (5, 10, 23)
}
_PHRASES = {
    "embed": "embed|embedding|embeddings",
    "final_norm": "final (rms ?|layer ?)?norm|output norm",
    "logits": "(final )?logits",
}
_IN_LAYER = re.compile(r"(?:after )?(?:layer|block) ?([0-9]{1,9})(?: (?:after )?(.+))?")
_PARTS = {"": "out", "output": "out"} | {f"{role}_proj": role for role in "qkv"}
_PARTS |= {"o_proj": "attn_out", "gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_out"}


def node_of(label: str) -> str | None:
    if execution_key(label) or label.startswith("weights."):
        return label
    words = " ".join(re.findall(r"[a-z]+|[0-9]+", label.lower()))
    if in_layer := _IN_LAYER.fullmatch(words):
        part = (in_layer[2] or "").replace(" ", "_")
        node = f"layers.{int(in_layer[1])}.{_PARTS.get(part, part)}"
        if execution_key(node):
            return node
    phrased = (node for node, phrase in _PHRASES.items() if re.fullmatch(f"(after )?({phrase})( output)?", words))
    return _CHECKPOINTS.get(label) or llama_orch.node_of(label) or next(phrased, None) or torch_modules.node_of(label)


def name_records(trace: Trace) -> Named:
    return [(node_of(record.name) or record.name, record) for record in trace.records]


def translate(trace: Trace, model: Model) -> Translation:
    named = name_records(trace)
    if model.graph.layers != _CHECKPOINT_DEPTH:
        first = {record.name: record for record in reversed(trace.records) if record.name in ("C23", "C24", "C25")}
        late = {label: _late_checkpoint(record, trace, model) for label, record in first.items()}
        named = [(late.get(record.name, name), record) for name, record in named]
    return llama_orch.settle(named, trace, model)


def _late_checkpoint(record: Record, trace: Trace, model: Model) -> str:
    """In a model of another depth, C23 may be layer 23 or the last layer, and so on."""
    ending = f"layers.{model.graph.layers - 1}.out" if record.name == "C23" else _CHECKPOINTS[record.name]
    names, run = [ending, f"layers.{record.name[1:]}.out"], known_run(trace, model)
    if names[1] not in model.graph or names[1] == ending:
        return ending
    rows = np.array(record.positions or (0,))
    if run is None or rows[0] >= len(run):
        return record.name
    index = nearest(model, run, record.load()[None], [(name, rows) for name in names])
    return record.name if index is None else names[index]
