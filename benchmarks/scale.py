"""Time and memory on a model of Qwen2.5-7B's shape, and their growth with tokens and with layers.

    python benchmarks/scale.py large --llama-cpp PREFIX [--layers 28] [--folder DIR]     (needs 22 GB of disk)
    python benchmarks/scale.py growth [--folder DIR]

With --folder, models and traces are kept there and used again.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from baselines import DEQUANTISE
from processes import LAYERDIFF, measure

MEMORY_CAP = 4 * 10**9


def make_model(folder, shape, layers, *options):
    model = folder / f"{shape}-{layers}"
    if not model.exists():
        measure([sys.executable, Path(__file__).with_name("random_models.py"), model, shape, layers, *options])
    return model


def make_trace(trace, model, *options):
    if not trace.exists():
        measure([*LAYERDIFF, "capture", "--model", model, "-o", trace, *options])
    return trace


def large(arguments, folder):
    original = make_model(folder, "7B", arguments.layers, "--quantise", arguments.llama_cpp / "bin" / "llama-quantize")
    file = original / "Q4_K_M.gguf"
    trace = make_trace(original / "trace", file, "--engine", "llama.cpp", "--llama-cpp", arguments.llama_cpp)
    baseline, _ = measure([sys.executable, "-c", DEQUANTISE, file])
    print(f"gguf dequantises the file in {baseline:.1f} s", flush=True)
    for command in (["check", trace, "--model", file], ["audit", file, "--original", original]):
        seconds, megabytes = measure([*LAYERDIFF, *command], memory_cap=MEMORY_CAP)
        print(f"{command[0]}: {seconds:.1f} s, {seconds / baseline:.2f} times that; {megabytes:.0f} MB", flush=True)


def arithmetic(layers, tokens):
    """Multiplications of the 135M shape: weights, causal attention and the head."""
    return layers * (3_538_944 * tokens + 576 * tokens**2) + 576 * 49152 * tokens


def growth(arguments, folder):
    print("| Layers | Tokens | Arithmetic | Seconds | MB |\n|---|---|---|---|---|")
    for layers, tokens in ((8, 400), (8, 4000), (80, 400)):
        model = make_model(folder, "135M", layers)
        options = ["--engine", "transformers", "--dtype", "bfloat16", "--length", tokens]
        trace = make_trace(model / f"trace-{tokens}", model, *options)
        seconds, megabytes = measure([*LAYERDIFF, "check", trace, "--model", model])
        times = arithmetic(layers, tokens) / arithmetic(8, 400)
        print(f"| {layers} | {tokens} | {times:.1f}× | {seconds:.1f} | {megabytes:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("large", "growth"))
    parser.add_argument("--llama-cpp", type=Path, help="an install prefix")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    if arguments.part == "large" and not arguments.llama_cpp:
        parser.error("large needs --llama-cpp")
    with tempfile.TemporaryDirectory() as scratch:
        (large if arguments.part == "large" else growth)(arguments, arguments.folder or Path(scratch))


if __name__ == "__main__":
    main()
