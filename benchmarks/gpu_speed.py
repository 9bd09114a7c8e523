"""Tokens a second of the built-in engine on a GPU, beside llama.cpp's CUDA backend, on random weights.

    python benchmarks/gpu_speed.py FOLDER --tools PREFIX/bin [--only NAME...] [--profile]

FOLDER keeps the models (22 GB). --profile adds where the time of one decoded token goes.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import random_models
import torch

import layerdiff

MODELS = {
    "0.5B-F16": ("0.5B", 24, "F16"),
    "0.5B-Q8_0": ("0.5B", 24, "Q8_0"),
    "0.5B-Q4_K_M": ("0.5B", 24, "Q4_K_M"),
    "1.5B-F16": ("1.5B", 28, "F16"),
    "1.5B-Q4_K_M": ("1.5B", 28, "Q4_K_M"),
    "7B-F16": ("7B", 28, "F16"),
}
DECODED, PROMPT, DEPTH, ROUNDS = 128, 512, 4096, 5
TESTS = {"decode": (0, DECODED, 0), "prefill": (PROMPT, 0, 0), f"decode at {DEPTH}": (0, DECODED, DEPTH)}


def model_file(folder, name, tools=None):
    shape, layers, type_name = MODELS[name]
    path = folder / shape / f"{type_name}.gguf"
    if not path.exists():
        quantise = tools and tools / "llama-quantize"
        random_models.write_gguf(path.parent, shape, random_models.draw(shape), layers, type_name, quantise)
    return path


def rate(engine, prompt, decoded, depth):
    """By the wall clock, through the interface that users have, so with sampling and text."""
    ids = list(range(1, 1 + (prompt or depth or 1)))
    started = time.perf_counter()
    times = [time.perf_counter() for _ in engine.stream(ids, max_tokens=decoded + 1, ignore_eos=True)]
    torch.cuda.synchronize()
    return prompt / (times[0] - started) if prompt else decoded / (times[-1] - times[0])


def ours(engine):
    # The first round compiles kernels, and the second records graphs.
    return {name: [rate(engine, *test) for _ in range(2 + ROUNDS)][2:] for name, test in TESTS.items()}


def theirs(path, tools):
    results = {}
    for options in (["-p", PROMPT, "-n", DECODED], ["-p", 0, "-n", DECODED, "-d", DEPTH]):
        command = [tools / "llama-bench", "-m", path, "-ngl", 99, "-fa", 1, "-r", ROUNDS, "-o", "json", *options]
        for test in json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout):
            assert "CUDA" in test["backends"], test["backends"]
            results[test["n_prompt"], test["n_gen"], test["n_depth"]] = test["samples_ts"]
    return {name: results[test] for name, test in TESTS.items()}


def profile(engine):
    """Kernels overlap, so each is charged the time from the end of the one before to its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        rate(engine, 0, 16, 0)
    kernels = sorted((each.time_range.end, each.name) for each in profiler.events() if each.name.startswith("_"))
    ends = [index for index, (_, name) in enumerate(kernels) if name == "_advance"]
    token, spent = kernels[ends[8] : ends[9] + 1], defaultdict(list)
    layer = ("Q, K and V", "attention", "output", "gate and up", "down")
    labels = ["embedding", *layer * ((len(token) - 5) // len(layer)), "logits", "sampling", "sampling"]
    for label, (before, _), (end, _) in zip(labels, token, token[1:], strict=False):
        spent[label].append(end - before)
    return ", ".join(f"{label} {len(each)} × {statistics.mean(each):.1f} µs" for label, each in spent.items())


def spread(samples):
    return f"{statistics.median(samples):,.0f} ({min(samples):,.0f} to {max(samples):,.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tools", type=Path, required=True, help="has llama-bench and llama-quantize")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}\n| Model | Test | llama.cpp | layerdiff | Ratio |\n|---|---|---|---|---|")
    engines = {}
    for name in arguments.only:
        path = model_file(arguments.folder, name, arguments.tools)
        engines[name] = layerdiff.load_engine(path, device="cuda", context=2 * DEPTH)
        found, rival = ours(engines[name]), theirs(path, arguments.tools)
        for test in TESTS:
            ratio = statistics.median(found[test]) / statistics.median(rival[test])
            print(f"| {name} | {test} | {spread(rival[test])} | {spread(found[test])} | {ratio:.2f} |", flush=True)
    for name in engines if arguments.profile else ():  # last, since the profiler slows all later launches
        print(f"{name}: {profile(engines[name])}", flush=True)


if __name__ == "__main__":
    main()
