"""Runs transformers, with or without a mistake, and keeps a part of the trace. Shared by tests and benchmarks."""

import tempfile
from dataclasses import replace

import layerdiff
from engines.plain_engine import varied_calls
from engines.porting_mistakes import loaded
from layerdiff.capturing.transformers.running import forward_calls
from layerdiff.graph.run import Run

_SCRATCH = tempfile.TemporaryDirectory()
_INSIDE_MODULES = {"q_rope", "k_rope", "k_cache", "v_cache", "scores", "probs", "attn", "experts", "expert_weights"}
DENSITIES = {
    "full": lambda role: True,
    "modules": lambda role: role not in _INSIDE_MODULES,
    "layers": lambda role: role in ("embed", "out", "final_norm", "logits"),
    "logits": lambda role: role == "logits",
}


def traced(folder, mistake=None, dtype="float32", seed=0):
    path = tempfile.mkdtemp(dir=_SCRATCH.name)
    with loaded(folder, dtype, mistake) as model, layerdiff.capture_model(model, path):
        forward_calls(model, Run.from_calls(varied_calls(512, seed, (29, 15, 1, 1, 1, 1))), True, lambda *_: None)
    return layerdiff.read_trace(path)


def thinned(trace, density):
    keeps = DENSITIES.get(density, density)
    return replace(trace, records=[each for each in trace.records if keeps(each.name.rpartition(".")[2])])
