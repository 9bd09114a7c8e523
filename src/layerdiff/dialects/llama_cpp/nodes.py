"""Tells which node each of ggml's tensors holds.

Names alone cannot: `Qcur-0` is a product, a sum, a reshape and a RoPE in turn, and many tensors are only `node_17`.
So a tensor is known by its operation, by the weight that it reads and by what its sources were.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from layerdiff.graph.experts import Weigh
from layerdiff.graph.node import Graph
from layerdiff.graph.operations import Embed, Linear
from layerdiff.trace.trace import Record

LOGITS = "result_output"

_WEIGHT = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_CACHE = re.compile(r"cache_([kv])_l(\d+)")
_NAME = re.compile(r"(\w+)-(\d+)")
# Views add "(view)" and the like, and a copy on another backend is "CUDA0#name#0".
_DECORATION = re.compile(r"^[^#]*#|#\d+$| \(.*")

_IN_EXPERTS = "inside the experts"
_BY_WEIGHT = {
    "attn_norm": "attn_norm",
    "attn_qkv": "qkv",
    "attn_q": "q",
    "attn_k": "k",
    "attn_v": "v",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
    "attn_output": "attn_out",
    "post_attention_norm": "attn_post_norm",
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "router",
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps", "ffn_down_exps"), _IN_EXPERTS),
    "ffn_gate": "ffn_gate",
    "ffn_up": "ffn_up",
    "ffn_down": "ffn_out",
    "post_ffw_norm": "ffn_post_norm",
    "output_norm": "final_norm",
    "output": "logits",
    "token_embd": "logits",
}
# A name that is sure outranks the weight, or a tensor made with the wrong weight would pass as another node.
_BY_NAME = {
    ("MUL_MAT", "Qcur"): "q",
    ("MUL_MAT", "Kcur"): "k",
    ("MUL_MAT", "Vcur"): "v",
    ("MUL_MAT", "ffn_gate"): "ffn_gate",
    ("MUL_MAT", "ffn_up"): "ffn_up",
    ("MUL", "attn_norm"): "attn_norm",
    ("MUL", "ffn_norm"): "ffn_norm",
    ("ADD", "ffn_inp"): "attn_residual",
    ("ADD", "l_out"): "out",
    ("ROPE", "Qcur"): "q_rope",
    ("ROPE", "Kcur"): "k_rope",
    ("SOFT_MAX", "kq_soft_max"): "probs",
}
_PARTS_OF_FUSED = {"Qcur": "q", "Kcur": "k", "Vcur": "v"}
_AFTER_ROPE = {"q": "q_rope", "q_norm": "q_rope", "k": "k_rope", "k_norm": "k_rope"}
_AFTER_ADD = {"attn_out": "attn_residual", "attn_post_norm": "attn_residual", "ffn_out": "out", "ffn_post_norm": "out"}
_STEPS = {
    ("SCALE", "embed"): "embed",
    ("MUL", "embed"): "embed",
    ("SCALE", "q_rope"): "scaled query",
    **{(operation, role): role for operation in ("SCALE", "TANH") for role in ("scores", "logits")},
    ("SOFT_MAX", "scores"): "probs",
    **{(operation, "router"): "expert scores" for operation in ("SOFT_MAX", "SIGMOID")},
    **{(operation, "expert_weights"): "expert_weights" for operation in ("DIV", "SCALE", "SOFT_MAX")},
    ("SUM_ROWS", "expert_weights"): "sum of weights",
    **{(operation, "sum of weights"): "sum of weights" for operation in ("CLAMP", "SCALE")},
}
_ROTATED = ("q", "q_rope", "scaled query", "k", "k_rope", "v", "mixed")
COPIES = {"RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE", "CONT", "CPY", "DUP", "GET_ROWS", "SET_ROWS"}
_ACTIVATIONS = re.compile(r"GLU|GELU|SILU|RELU|UNARY|SQR|^MUL$")


@dataclass(frozen=True)
class _Meaning:
    role: str
    """A node's role, or a step on the way to one."""
    layer: int | None = None

    @property
    def node(self) -> str:
        return self.role if self.layer is None else f"layers.{self.layer}.{self.role}"


class CallReader:
    """Follows the tensors of one forward call, in order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: dict[str, Record] = {}
        self.unknown: list[Record] = []
        self.rotations: dict[str, int] = {}
        """The size of the rotation that keys ("k") or values ("v") get before they are cached."""
        self._newest = ""
        self._latest: dict[str, tuple[_Meaning | None, Record]] = {}

    def read(self, record: Record) -> None:
        operation = str(record.attributes.get("op", ""))
        names = [str(name) for name in record.attributes.get("sources", ())]
        sources = [self._latest.get(name) or self._latest.get(bare_name(name), (None, record)) for name in names]
        meanings = [meaning for meaning, _ in sources]
        if operation in COPIES:
            meaning = self._copied(record, operation, names, meanings)
        else:
            meaning = self._computed(record, operation, names, meanings)
            if meaning is None:
                self.unknown.append(record)
            elif meaning.node in self.graph:
                self.nodes[meaning.node] = record  # a later step, such as the bias, replaces an earlier one
            if meaning and meaning.role == "attn_out" and operation == "MUL_MAT" and sources[-1][1] is not record:
                # Whatever the projection reads is the attention's output, with any rotation undone.
                self.nodes[replace(meaning, role="attn").node] = sources[-1][1]
            if meaning and meaning.role == "out":
                # The experts are summed one by one, and only the residual add shows which sum is the last.
                sums = (each for source, each in sources if source and source.role == _IN_EXPERTS)
                if (total := next(sums, None)) and (name := replace(meaning, role="ffn_out").node) in self.graph:
                    self.nodes[name] = total
        self._latest[record.name] = meaning, record
        if meaning and self.nodes.get(meaning.node) is record:
            self._newest = meaning.node

    def drop_unfinished(self) -> None:
        """Forget the last node of a trace that stops before the last step of it, such as its bias."""
        if record := self.nodes.get(self._newest):
            operation = self.graph[self._newest].operation
            awaited = bool(operation.weights().keys() & {"bias", "position_table"})
            awaited |= isinstance(operation, Weigh) or (isinstance(operation, Embed) and operation.scale != 1)
            uncapped = isinstance(operation, Linear) and operation.cap and record.name != LOGITS
            if uncapped or (awaited and record.attributes.get("op") in ("MUL_MAT", "MUL", "GET_ROWS")):
                del self.nodes[self._newest]

    def _copied(
        self, record: Record, operation: str, names: list[str], sources: list[_Meaning | None]
    ) -> _Meaning | None:
        cache, named = _CACHE.search(record.name), _NAME.fullmatch(record.name)
        source = sources[0] if sources else None
        if cache and "cache_type" in record.attributes:
            meaning = _Meaning(f"{cache[1]}_cache", int(cache[2]))
        elif operation == "GET_ROWS" and names and bare_name(names[0]) == "token_embd.weight":
            meaning = _Meaning("embed")
            if "embed" in self.nodes:  # some builds look the tokens up again, for a path that they do not take
                return meaning
        elif operation == "GET_ROWS" and names and bare_name(names[0]) == "position_embd.weight":
            return _Meaning("position")
        elif named and named[1] == "ffn_moe_topk":
            meaning = _Meaning("experts", int(named[2]))
        elif operation == "GET_ROWS" and source and source.role == "expert scores":
            meaning = replace(source, role="expert_weights")
        elif source and source.role == "qkv" and named and named[1] in _PARTS_OF_FUSED:
            meaning = replace(source, role=_PARTS_OF_FUSED[named[1]])
        else:
            return source
        if meaning.node in self.graph:
            self.nodes[meaning.node] = record
        return meaning

    def _computed(
        self, record: Record, operation: str, names: list[str], sources: list[_Meaning | None]
    ) -> _Meaning | None:
        named = _NAME.fullmatch(record.name)
        if named and (operation, named[1]) in _BY_NAME and not any("_rot" in name for name in names):
            return _Meaning(_BY_NAME[operation, named[1]], int(named[2]))
        known = [source for source in sources if source]
        weight = next(filter(None, (_WEIGHT.fullmatch(bare_name(name)) for name in names)), None)
        if weight and weight[2] in _BY_WEIGHT:
            if weight[3] == "bias" and known:
                return known[0]
            layer = None if weight[1] is None else int(named[2] if named else weight[1])
            return _Meaning(_BY_WEIGHT[weight[2]], layer)
        if operation in ("RMS_NORM", "NORM"):
            return _Meaning("before its weight")
        cache = next(filter(None, map(_CACHE.search, names)), None)
        if cache and operation in ("MUL_MAT", "FLASH_ATTN_EXT"):
            is_scores = operation == "MUL_MAT" and cache[1] == "k"
            return _Meaning("scores" if is_scores else "mixed", int(cache[2]))
        return next(filter(None, (self._following(record, operation, source) for source in known)), None)

    def _following(self, record: Record, operation: str, source: _Meaning) -> _Meaning | None:
        """What an operation without a weight makes of `source`."""
        role = _STEPS.get((operation, source.role))
        if source.role == _IN_EXPERTS:
            role = _IN_EXPERTS
        elif operation == "ROPE":
            role = _AFTER_ROPE.get(source.role)
        elif operation == "ADD":
            role = "embed" if source.role == "position" else _AFTER_ADD.get(source.role)
        elif operation == "MUL_MAT" and source.role in _ROTATED:
            role = "rotated"
            if source.role[0] in "kv":
                self.rotations[source.role[0]] = record.shape[-1]
        elif _ACTIVATIONS.search(operation) and source.role in ("ffn_gate", "ffn_up", "ffn_act"):
            role = "ffn_act"
        return replace(source, role=role) if role else None


@lru_cache(maxsize=1 << 14)
def bare_name(name: str) -> str:
    return _DECORATION.sub("", name)
