"""Runs transformers, with or without a mistake, and keeps a part of the trace. Shared by tests and benchmarks."""

import tempfile
from dataclasses import replace

import layerdiff
from engines.plain_engine import varied_calls
from engines.porting_mistakes import loaded

_SCRATCH = tempfile.TemporaryDirectory()
_INSIDE_MODULES = {"q_rope", "k_rope", "k_cache", "v_cache", "scores", "probs", "attn", "experts", "expert_weights"}
DENSITIES = {
    "full": lambda role: True,
    "modules": lambda role: role not in _INSIDE_MODULES,
    "layers": lambda role: role in ("embed", "out", "final_norm", "logits"),
    "logits": lambda role: role == "logits",
}


def traced(folder, mistake=None, dtype="float32", seed=0):
    import torch
    import transformers

    path = tempfile.mkdtemp(dir=_SCRATCH.name)
    with loaded(folder, dtype, mistake) as model, layerdiff.capture_model(model, path):
        cache = transformers.DynamicCache(config=model.config)
        for ids in varied_calls(512, seed, lengths=(29, 15, 1, 1, 1, 1)):  # past the windows, and LongRoPE's switch
            model(torch.tensor([ids]), cache=cache, use_cache=True)
    return layerdiff.read_trace(path)


def thinned(trace, density):
    keeps = DENSITIES.get(density, density)
    return replace(trace, records=[each for each in trace.records if keeps(each.name.rpartition(".")[2])])
