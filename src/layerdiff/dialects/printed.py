"""Labels in logs: node names, llama-orch's checkpoints, module names, and a few everyday phrases."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from layerdiff.dialects import llama_orch, torch_modules
from layerdiff.dialects.by_value import known_run, nearest
from layerdiff.dialects.translation import Translation
from layerdiff.models.model import Model
from layerdiff.report.text import shortened
from layerdiff.trace.node_names import execution_key, layers_among, one_layer_earlier
from layerdiff.trace.trace import Named, Record, Trace

_FEWEST_ALIKE = 4
_CHECKPOINT_DEPTH = 24
_CHECKPOINTS = {"C0": "embed", "C1": "layers.0.out", "C24": "final_norm", "C25": "logits"} | {
    f"C{layer}": f"layers.{layer}.out" for layer in (5, 10, 23)
}
_PHRASES = {
    "embed": "embed|embedding|embeddings",
    "final_norm": "final (rms ?|layer ?)?norm|output norm",
    "logits": "(final )?logits",
}
_IN_LAYER = re.compile(r"(?:after )?(?:layers?|block|blk|l) ?([0-9]{1,9})(?: (?:after )?(.+))?")
_NOT_FIRST_VALUES = re.compile(r"\b(?:last|top)[ _-]?[0-9]|\[[0-9]+\.\.\]$", re.IGNORECASE)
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
    by_label = defaultdict(list)
    for record in trace.records:
        if record.positions is None and "statistics" not in record.attributes:
            by_label[record.name].append(record)
    placed: dict[int, Record | None] = {}
    for records in by_label.values():
        if any(len(record.shape) > 1 for record in records):
            arrays = _placed_arrays(records, trace.calls or trace.given_calls)
            placed |= {id(record): next(arrays, None) for record in records}
    kept = filter(None, (placed.get(id(record), record) for record in trace.records))
    return [(node_of(record.name) or record.name, record) for record in kept]


def _placed_arrays(records: Sequence[Record], calls: Sequence[Sequence[int]]) -> Iterator[Record]:
    """The printed arrays of one label, with positions, as far as those can be known. The nth is of call n."""
    start = 0
    for index, record in enumerate(records):
        values = np.atleast_2d(record.load())
        count, elided = len(values), record.attributes.get("elided")
        length = len(calls[index]) if index < len(calls) else 0
        if 0 < length < count + bool(elided):  # rows that are not tokens: heads, or an input that is run again
            rows, length = [0], 0
        elif elided:
            rows = [*range(count // 2), *range(length - count // 2 if length else 0, length)]
        else:
            rows, length = [*range(count)], count
        kept = Record.holding(record.name, values[: len(rows)])
        yield replace(record, shape=kept.shape, load=kept.load, positions=tuple(start + row for row in rows))
        if not length:
            return
        start += length


def translate(trace: Trace, model: Model) -> Translation:
    named, chatter = _without_chatter(name_records(trace), model)
    notes = [f"Lines taken for other output: {shortened(chatter, 3)}. --names maps labels to nodes."] * bool(chatter)
    given = any(record.label or record.name in _CHECKPOINTS for _, record in named)
    if not given and layers_among(name for name, _ in named) == range(1, model.graph.layers + 1):
        named = [(one_layer_earlier(name), record) for name, record in named]
        notes.append("The log counts its layers from 1, and this report from 0.")
    if model.graph.layers != _CHECKPOINT_DEPTH:
        first = {record.name: record for record in reversed(trace.records) if record.name in ("C23", "C24", "C25")}
        late = {label: _late_checkpoint(record, trace, model) for label, record in first.items()}
        named = [(late.get(record.name, name), record) for name, record in named]
    translation = llama_orch.settle(named, trace, model)
    return replace(translation, notes=translation.notes + notes)


def _without_chatter(named: Named, model: Model) -> tuple[Named, list[str]]:
    """A logger prints as many values of each tensor. Unknown labels with another number are timings and the like."""
    rows = [(name, record) for name, record in named if "statistics" not in record.attributes]
    lengths = {name: record.shape[-1] for name, record in reversed(rows) if record.shape}
    known = {name for name, record in rows if name in model.graph or record.label or node_of(name)}
    ranking = Counter(lengths.values()).most_common()
    usual = {length for name, length in lengths.items() if name in known}
    usual |= {length for length, count in ranking if count >= _FEWEST_ALIKE or (not known and count == ranking[0][1])}
    others = (name for name, _ in rows if name not in known)
    chatter = {name: None for name in others if lengths.get(name) not in usual or _NOT_FIRST_VALUES.search(name)}
    return [(name, record) for name, record in named if name not in chatter], list(chatter)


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
