"""What capture from transformers costs, against the same forward calls with no capture.

    python benchmarks/capture_speed.py [--model M] [--length 48] [--repeats 9]

The first table leaves out start-up, which is the same on both sides and would hide the cost. The last line has it in.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from baselines import FORWARD_ONLY

import layerdiff
from layerdiff.capturing.options import EngineOptions
from layerdiff.capturing.transformers.running import load
from layerdiff.graph.run import Run
from layerdiff.inputs.default import default_run
from layerdiff.models.traced.loading import run_calls


def compare(label, plain, captured, trace, repeats):
    """The two take turns, and the first round only warms up. Each capture writes a new trace."""

    def seconds(work):
        shutil.rmtree(trace, ignore_errors=True)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    rounds = [(seconds(plain), seconds(captured)) for _ in range(repeats + 1)][1:]
    without, with_capture = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{label:40} {without:7.3f} s plain {with_capture:7.3f} s captured {with_capture / without:5.2f} times")


def compare_calls(label, network, run, trace, repeats):
    def plain():
        with torch.inference_mode():
            for _ in run_calls(network, run.as_calls()):
                pass

    def captured():
        with layerdiff.capture_model(network, trace):
            plain()

    compare(label, plain, captured, trace, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=48)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    model = layerdiff.load_model(arguments.model)
    stepped = default_run(model, arguments.length)
    tokens = stepped.tokens.tolist()
    print("Aim: 1.5 times at most.")
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        for attention in ("eager", "sdpa"):
            network = load(model, EngineOptions(dtype=arguments.dtype, attention=attention))
            for name, run in (("one call", Run.from_calls([tokens])), ("two chunks and decode steps", stepped)):
                compare_calls(f"{attention}, {name}", network, run, trace, arguments.repeats)
        path, ids = model.files.path, ",".join(map(str, tokens))
        settings = ["--engine", "transformers", "--model", path, "--dtype", arguments.dtype, "--tokens", ids]

        def python(*words):
            return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)

        plain = python("-c", FORWARD_ONLY, path, arguments.dtype, ids)
        captured = python("-m", "layerdiff", "capture", *settings, "-o", trace)
        compare("whole processes, one call", plain, captured, trace, min(arguments.repeats, 3))


if __name__ == "__main__":
    main()
