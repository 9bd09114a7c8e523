"""Checks healthy engines, and prints every alarm and how close the rest came.

    python benchmarks/false_alarms.py [--inputs 6] [--real-inputs 3] [--llama-cpp DIR] [--models ID ...]

Each engine runs each model that it can on several new inputs, with its settings taken by rotation.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import layerdiff
from engines import tiny_models
from engines.plain_engine import HEALTHY
from layerdiff.inputs.default import default_run
from scoring import quantised, run_engine

REAL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TRANSFORMERS = list(itertools.product(("eager", "sdpa"), (True, False), ("float32", "float16", "bfloat16")))
ROUNDINGS = [name for name in HEALTHY if name != "float32_sequential"]  # that one takes minutes on a real model
FILE_TYPES = ("F16", "Q8_0", "Q4_0", "BF16", "Q5_0")
LENGTHS = (8, 13, 31, 48, 64, 100, 170)
LONG_EVERY = 11  # these inputs have 1,024 tokens
DENSITIES = {
    "every node": "",
    "layer outputs": (".out", "logits", "tokens", "steps"),
    "logits": ("logits", "tokens", "steps"),
}


def make_calls(model, seed):
    """A stretch of text, random ids, or a few ids repeated, in the calls that the default input has."""
    length = 1024 if seed % LONG_EVERY == LONG_EVERY - 1 else LENGTHS[seed % len(LENGTHS)]
    generator = np.random.default_rng(seed)
    text = default_run(model, 1024).tokens
    tokens = (
        np.roll(text, generator.integers(1024))[:length],
        generator.integers(model.vocabulary, size=length),
        np.roll(text, generator.integers(1024))[:length],
        np.resize(generator.choice(text, 3), length),
    )[(seed + seed // 12) % 4]
    return replace(default_run(model, length), tokens=tokens).as_calls()


def run(engine, folder, calls, seed, path, llama_cpp):
    """The trace, the model that it ran, and the settings."""
    if engine == "test engine":
        rounding = ROUNDINGS[seed % len(ROUNDINGS)]
        return run_engine(folder, rounding=rounding, calls=calls), folder, [rounding]
    if engine == "transformers":
        attention, cache, dtype = TRANSFORMERS[seed % len(TRANSFORMERS)]
        calls = calls if cache else [[token for call in calls for token in call]]
        options = {"dtype": dtype, "attention": attention, "cache": cache}
        return layerdiff.capture(engine, folder, path, tokens=calls, **options), folder, options.values()
    type_name = FILE_TYPES[seed % len(FILE_TYPES)]
    options = {"llama_cpp": llama_cpp, "flash_attention": seed % 2 == 0} if engine == "llama.cpp" else {}
    file = quantised(folder, type_name)
    return layerdiff.capture(engine, file, path, tokens=calls, threads=1, **options), file, [type_name]


def engines_for(name, llama_cpp):
    if name in tiny_models.MORE_NAMES:
        return ["transformers"]
    # llama.cpp ignores the window of a Mistral file, which is a fault.
    return ["transformers", "test engine", "builtin", *["llama.cpp"] * bool(llama_cpp and name != "mistral")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--inputs", type=int, default=6, help="for each engine and tiny model")
    parser.add_argument("--real-inputs", type=int, default=3, help="for each engine and real model")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--models", nargs="+", default=(*tiny_models.NAMES, *tiny_models.MORE_NAMES, *REAL))
    arguments = parser.parse_args()
    verdicts, closest, seeds = defaultdict(Counter), Counter(), defaultdict(itertools.count)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            tiny = name in (*tiny_models.NAMES, *tiny_models.MORE_NAMES)
            model = layerdiff.load_model(tiny_models.build(name, Path(scratch) / name) if tiny else name)
            inputs = range(arguments.inputs if tiny else arguments.real_inputs)
            for engine, _ in itertools.product(engines_for(name, arguments.llama_cpp), inputs):
                seed = next(seeds[engine])
                calls = make_calls(model, seed)
                path = Path(scratch) / "trace"
                source, file, settings = run(engine, model.files.path, calls, seed, path, arguments.llama_cpp)
                trace, row = layerdiff.read_trace(source), []
                # llama.cpp's tensors are known by their neighbours, so its traces cannot be thinned by name.
                for endings in [""] if engine == "llama.cpp" else DENSITIES.values():
                    records = [record for record in trace.records if record.name.endswith(endings)]
                    report = layerdiff.check(replace(trace, records=records), file)
                    worst = max(report.nodes, key=lambda node: node.excess)
                    verdicts[engine][report.verdict] += 1
                    closest[engine] = max(closest[engine], worst.excess)
                    row.append(f"{report.verdict} {worst.excess:.2f} {worst.name}")
                print(engine, name, sum(map(len, calls)), *settings, *row, sep=" | ", flush=True)
    print("\n| Engine | Checks | False alarms | Inconclusive | Closest to a limit |\n|---|---|---|---|---|")
    for engine, counts in verdicts.items():
        print(
            f"| {engine} | {counts.total()} | {counts['diverges']} | {counts['inconclusive']} | {closest[engine]:.2f} |"
        )


if __name__ == "__main__":
    main()
