"""Checks healthy runs of transformers, and prints every alarm and how close the rest came.

    python benchmarks/false_alarms.py [--inputs 24] [--models ID ...]

Each input is new, and gets its length, dtype, attention implementation and use of the cache by rotation.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import layerdiff
from engines import tiny_models
from layerdiff.inputs.default import default_run

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "qwen2", "qwen3")
SETTINGS = list(itertools.product(("eager", "sdpa"), (True, False), ("float32", "float16", "bfloat16")))
LENGTHS = (8, 13, 31, 48, 64, 100, 170)
LONG_EVERY = 7  # these inputs have 1,024 tokens
DENSITIES = {"every node": "", "layer outputs": (".out", "logits"), "logits": "logits"}


def make_calls(model, length, seed):
    """A stretch of text, random ids, or a few ids repeated, in the calls that the default input has."""
    generator = np.random.default_rng(seed)
    run = default_run(model, length)
    text = default_run(model, 1024).tokens
    tokens = (
        np.roll(text, generator.integers(1024))[:length],
        generator.integers(model.vocabulary, size=length),
        np.roll(text, generator.integers(1024))[:length],
        np.resize(generator.choice(text, 3), length),
    )[seed % 4]
    return replace(run, tokens=tokens).as_calls()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=24)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    verdicts, closest = Counter(), 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for name, seed in itertools.product(arguments.models, range(arguments.inputs)):
            folder = Path(scratch) / name
            if name in tiny_models.NAMES and not folder.exists():
                tiny_models.build(name, folder)
            model = layerdiff.load_model(folder if folder.exists() else name)
            attention, cache, dtype = SETTINGS[seed % len(SETTINGS)]
            length = 1024 if seed % LONG_EVERY == LONG_EVERY - 1 else LENGTHS[(seed + seed // 7) % len(LENGTHS)]
            calls = make_calls(model, length, seed)
            calls = calls if cache else [[token for call in calls for token in call]]
            path = Path(scratch) / "trace"
            options = {"dtype": dtype, "attention": attention, "cache": cache}
            layerdiff.capture("transformers", model, path, tokens=calls, **options)
            trace = layerdiff.read_trace(path)
            row = []
            for endings in DENSITIES.values():
                records = [record for record in trace.records if record.name.endswith(endings)]
                report = layerdiff.check(replace(trace, records=records), model)
                worst = max(report.nodes, key=lambda node: node.excess)
                verdicts[report.verdict] += 1
                closest = max(closest, worst.excess)
                row.append(f"{report.verdict} {worst.excess:.2f} {worst.name}")
            print(name, length, *options.values(), *row, sep=" | ", flush=True)
    print(f"{dict(verdicts)}; the closest came to {closest:.2f} of its limit")


if __name__ == "__main__":
    main()
