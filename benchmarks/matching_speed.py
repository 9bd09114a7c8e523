"""What matching by value adds to a check, and how its cost grows with the number of tensors.

python benchmarks/matching_speed.py [--model M] [--repeats 3]

Times are CPU seconds in one thread, the least of the repeats. Opaque traces have no order either.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import layerdiff
from disguises import opaque, with_shuffled_axes
from engines import tiny_models
from engines.plain_engine import thin
from engines.planted import FAULTS
from engines.settings import read_settings
from layerdiff.analysis.binding import bind
from layerdiff.models.files import open_files
from scoring import run_engine

CASES = [(None, "full"), (None, "layers"), (None, "logits"), ("gelu_for_silu", "full"), ("gelu_for_silu", "layers")]
DEPTHS = (4, 16, 64)


def seconds(repeats, function, *arguments):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def disguised(dump, folder):
    return opaque(with_shuffled_axes(dump, read_settings(folder).head_size), ordered=False)[0]


def compare_checks(folder, repeats):
    model = layerdiff.load_model(folder)
    dumps = {fault: run_engine(folder, *[FAULTS[fault]] if fault else []) for fault in dict(CASES)}
    print("| Fault | Trace | Our names | Opaque names | Ratio |\n|---|---|---|---|---|")
    for fault, density in CASES:
        dump = thin(dumps[fault], density)
        named, hidden = (seconds(repeats, layerdiff.check, each, model) for each in (dump, disguised(dump, folder)))
        print(f"| {fault or 'None'} | {density} | {named:.2f} s | {hidden:.2f} s | {hidden / named:.2f} |", flush=True)


def compare_depths(repeats):
    print("\n| Layers | Tensors | Matching | For each tensor |\n|---|---|---|---|")
    for depth in DEPTHS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = tiny_models.build("llama", scratch, num_hidden_layers=depth)
            trace = layerdiff.read_trace(disguised(run_engine(folder), folder))
            taken, count = seconds(repeats, bind, trace, layerdiff.load_model(folder)), len(trace.records) - 2
        print(f"| {depth} | {count} | {taken:.2f} s | {1000 * taken / count:.2f} ms |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama family")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    compare_checks(open_files(arguments.model).path, arguments.repeats)
    compare_depths(arguments.repeats)


if __name__ == "__main__":
    main()
