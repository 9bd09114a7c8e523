"""A NumPy inference engine for GPT-2, Llama, Mistral, Qwen2 and Qwen3 that dumps every node.

    engine = Engine(folder, rounding=HEALTHY["bfloat16_fused"], faults=[FAULTS["score_scale_7_percent"]])
    np.savez("trace.npz", **thin(engine.run(varied_calls(engine.model.vocabulary)), "layers"))

Its methods are small so that a planted fault can override one step, and several faults can stack.
"""

from collections import defaultdict

import numpy as np

from engines.attention import Attention
from engines.checkpoints import open_checkpoint
from engines.densities import DENSITIES, role_of, thin
from engines.kernels import Kernels
from engines.loader import Loader
from engines.rounding import CONVENTIONS, HEALTHY, Conventions, Rounding

__all__ = ["CONVENTIONS", "DENSITIES", "HEALTHY", "Conventions", "Engine", "Rounding", "thin", "varied_calls"]

_RESIDUAL_STREAM = ("embed", "attn_residual", "out", "logits")
# Nodes that a fused engine hands to the next step in registers.
_INSIDE_KERNELS = ("q", "k", "q_norm", "k_norm", "scores", "probs", "attn_out", "ffn_gate", "ffn_up", "ffn_out")
_SPARE_SLOTS = 8


def varied_calls(vocabulary, seed=0, lengths=(37, 19, 1, 1, 1, 1, 1, 1, 1, 1)):
    """Random ids. The default, a prefill, a second chunk and eight decode steps, shows every planted fault."""
    generator = np.random.default_rng(seed)
    return [generator.integers(vocabulary, size=length).tolist() for length in lengths]


class Engine(Loader, Kernels, Attention):
    def __new__(cls, folder, rounding=None, faults=(), **options):
        """Each fault's change is a mixin. The first in the list is outermost."""
        changes = tuple(dict.fromkeys(fault.change for fault in faults))
        return super().__new__(type("FaultyEngine", (*changes, cls), {}) if changes else cls)

    def __init__(self, folder, rounding=None, faults=(), *, conventions=None, gguf=None):
        """Settings come from `folder`; so do the weights, unless `gguf` names a file converted from it."""
        self.checkpoint = open_checkpoint(folder, gguf)
        self.model = self.checkpoint.model
        self.rounding = rounding or Rounding()
        self.conventions = conventions or Conventions()
        self.faults = tuple(faults)
        self.parameters = {}
        self.layer = None  # None outside the layers
        self.configure()

    def configure(self):
        """The place for a fault to misread the settings."""

    def run(self, calls, *, sample=False):
        """Process one sequence, given as the ids of each forward call, and return the dump.

        Nodes are float32 [tokens, width]; `scores` and `probs` are [heads, tokens, tokens], with zeros (or the mask
        value) for keys of later calls. Row t of a cache is slot t as read by the call that processed token t.
        `sample` adds `token_probs` and the greedy `next_token` of every row.
        """
        tokens = np.concatenate(calls).astype(np.int64)
        self.allocate(len(tokens) + _SPARE_SLOTS)
        with np.errstate(all="ignore"):  # hardware overflows in silence
            for call, ids in enumerate(calls):
                self.call, self.count = call, len(ids)
                self.forward(np.asarray(ids))
                self.seen += self.count
        dump = {"tokens": tokens, "steps": np.repeat(np.arange(len(calls)), [len(ids) for ids in calls])}
        dump |= {name: self.join(role_of(name), pieces) for name, pieces in self.recorded.items()}
        self.recorded.clear()
        if sample:
            weights = np.exp(dump["logits"] - dump["logits"].max(axis=1, keepdims=True))
            dump["token_probs"] = weights / weights.sum(axis=1, keepdims=True)
            dump["next_token"] = dump["logits"].argmax(axis=1)
        return dump

    def allocate(self, slots):
        # Fresh device memory is not zero. A healthy engine never reads these leftovers.
        generator = np.random.default_rng(0)
        shape = (self.model.layers, slots, self.model.kv_heads * self.model.head_size)
        self.cache = {role: self.store(generator.standard_normal(shape)) for role in ("k_cache", "v_cache")}
        self.buffers = {}  # the latest value of each role: scratch memory that every layer reuses
        self.recorded = defaultdict(list)
        self.seen = 0  # tokens in earlier calls

    @property
    def decoding(self):
        return self.count == 1 and self.seen > 0

    def past_length(self):
        return self.seen

    def positions(self, role):
        """[tokens] the positions of this call."""
        return self.past_length() + np.arange(self.count)

    def forward(self, ids):
        hidden = self.keep("embed", self.embed(ids))
        for layer in range(self.model.layers):
            self.layer = layer
            hidden = self.block(hidden)
        self.layer = None
        normed = self.keep("final_norm", self.norm("final_norm", hidden))
        return self.keep("logits", self.linear("logits", normed))

    def embed(self, ids):
        rows = self.parameter("embed")[ids]
        return rows if self.model.rope_base else rows + self.parameter("position")[self.positions("embed")]

    def block(self, hidden):
        self.buffers["input"] = hidden
        mixed = self.attention(self.keep("attn_norm", self.norm("attn_norm", hidden)))
        branch = self.keep("attn_out", self.linear("attn_out", mixed))
        hidden = self.keep("attn_residual", self.add("attn_residual", hidden, branch))
        branch = self.feed_forward(self.keep("ffn_norm", self.norm("ffn_norm", hidden)))
        return self.keep("out", self.add("out", hidden, branch))

    def feed_forward(self, inputs):
        if self.model.family == "gpt2":
            active = self.activate(self.keep("ffn_up", self.linear("ffn_up", inputs)))
        else:
            active = self.gated(*(self.keep(role, self.linear(role, inputs)) for role in ("ffn_gate", "ffn_up")))
        return self.keep("ffn_out", self.linear("ffn_out", self.keep("ffn_act", active)))

    def keep(self, role, values):
        """Finish a node: round it, dump it, and return what the next step reads."""
        stored = values if self.rounding.wide_residual and role in _RESIDUAL_STREAM else self.store(values)
        self.record(role, stored)
        self.buffers[role] = values if self.rounding.fusion == "kernel" and role in _INSIDE_KERNELS else stored
        return self.buffers[role]

    def node_name(self, role):
        return role if self.layer is None else f"layers.{self.layer}.{role}"

    def record(self, role, values):
        self.recorded[self.node_name(role)].append(values.copy())

    def join(self, role, pieces):
        """One array from the pieces that each call recorded."""
        if role not in ("scores", "probs"):
            return np.concatenate(pieces)
        is_masked = role == "scores" and self.conventions.dump_masked_scores
        filler = self.store(self.conventions.mask_value) if is_masked else 0
        joined = np.full((len(pieces[0]), self.seen, self.seen), filler, np.float32)
        first = 0
        for piece in pieces:
            _, queries, keys = piece.shape
            joined[:, first : first + queries, :keys] = piece[..., : self.seen]
            first += queries
        return joined
