"""Checks healthy runs of real GPU kernels, and prints every alarm and how close the rest came.

    python benchmarks/gpu_calibration.py FOLDER --llama-cpp PREFIX [--only ENGINE...] [--seeds N...]

The model has the layers of Qwen2.5-0.5B, with random weights and the outliers of a trained one. Each trace is checked
at three densities on the GPU, and a short one on the CPU too.
"""

import argparse
import itertools
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import random_models
import torch
from false_alarms import DENSITIES, make_calls

import layerdiff

SHAPE, LAYERS, VOCABULARY = "0.5B", 4, 4096
FILES = ("F16", "Q8_0", "Q4_K_M")
UNDECLARED = "undeclared-tf32"  # transformers, with a trace that does not say how it multiplied
LONGEST_ON_CPU = 64
RUNS = {
    "transformers": [
        ("bfloat16", {"dtype": dtype, "attention": attention, "device": "cuda"})
        for dtype, attention in itertools.product(("float16", "bfloat16", "tf32", "float32"), ("eager", "sdpa"))
    ],
    UNDECLARED: [("bfloat16", {"dtype": "tf32", "attention": "eager", "device": "cuda"})],
    "llama.cpp": [(file, {"flash_attention": flash, "gpu_layers": 99}) for file in FILES for flash in (True, False)],
    "builtin": [(file, {"device": "cuda"}) for file in ("bfloat16", *FILES)],
}


def with_outliers(drawn):
    """Norm weights with a heavy tail, a few channels of the stream in the thousands, and biases that dwarf the keys."""
    generator = np.random.default_rng(1)

    def magnify(values, count, factor):
        values[generator.choice(len(values), count, replace=False)] *= values.dtype.type(factor)

    for layer in drawn[1]:
        magnify(layer["input_layernorm.weight"], 6, 8)
        magnify(layer["post_attention_layernorm.weight"], 6, 8)
        magnify(layer["self_attn.q_proj.bias"], 14, 40)
        magnify(layer["self_attn.k_proj.bias"], 4, 300)
        magnify(layer["mlp.up_proj.weight"], 4, 30)
    magnify(drawn[1][1]["mlp.down_proj.weight"], 3, 300)
    return drawn


def write_models(folder, quantise):
    drawn = with_outliers(random_models.draw(SHAPE))
    random_models.write_folder(folder / "bfloat16", SHAPE, drawn, LAYERS, VOCABULARY)
    for type_name in FILES:
        random_models.write_gguf(folder, SHAPE, drawn, LAYERS, type_name, quantise, VOCABULARY)


def capture(engine, model, path, calls, options):
    tf32 = options.get("dtype") == "tf32"
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    engine = "transformers" if engine == UNDECLARED else engine
    return layerdiff.capture(engine, model, path, tokens=calls, **options | ({"dtype": "float32"} if tf32 else {}))


def reports(engine, trace, model):
    if engine == UNDECLARED:
        trace = replace(trace, metadata={key: value for key, value in trace.metadata.items() if key != "precision"})
    # llama.cpp's tensors are known by their neighbours, so its traces cannot be thinned by name.
    for endings in [""] if engine == "llama.cpp" else DENSITIES.values():
        thinned = replace(trace, records=[record for record in trace.records if record.name.endswith(endings)])
        yield layerdiff.check(thinned, model, device="cuda")
    if sum(map(len, trace.calls)) <= LONGEST_ON_CPU:
        yield layerdiff.check(trace, model)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="an install prefix, built with CUDA")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 4, 6, 10], help="each gives an input")
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        write_models(arguments.folder, arguments.llama_cpp / "bin" / "llama-quantize")
    for engine in arguments.only:
        verdicts, closest = Counter(), 0.0
        for seed, (file, options) in itertools.product(arguments.seeds, RUNS[engine]):
            model = layerdiff.load_model(arguments.folder / (f"{file}.gguf" if file in FILES else file))
            build = {"llama_cpp": arguments.llama_cpp} if engine == "llama.cpp" else {}
            with tempfile.TemporaryDirectory() as scratch:
                path = capture(engine, model, Path(scratch) / "trace", make_calls(model, seed), options | build)
                found = list(reports(engine, layerdiff.read_trace(path), model))
            worst = [max(report.nodes, key=lambda node: node.excess) for report in found]
            verdicts.update(report.verdict for report in found)
            closest = max(closest, *(node.excess for node in worst))
            row = [f"{each.verdict} {node.excess:.2f} {node.name}" for each, node in zip(found, worst, strict=True)]
            print(engine, file, len(found[0].tokens), *options.values(), *row, sep=" | ", flush=True)
            print(*(f"{report}\n" for report in found if report.verdict != "agrees"), end="", flush=True)
        print(f"{engine}: {dict(verdicts)}; the closest came to {closest:.2f} of its limit", flush=True)


if __name__ == "__main__":
    main()
