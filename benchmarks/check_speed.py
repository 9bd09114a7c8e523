"""Time and peak memory of `layerdiff check` against the script that a user would write, as whole processes.

python benchmarks/check_speed.py [--model M] [--length 48] [--repeats 5]
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from baselines import BY_HAND, TO_NPZ
from processes import LAYERDIFF, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama family")
    parser.add_argument("--length", default="48")
    parser.add_argument("--attention", default="eager", help="eager also records scores and probs")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace, dump = Path(folder, "trace"), Path(folder, "dump.npz")
        settings = ["--dtype", "float32", "--attention", arguments.attention, "--length", arguments.length]
        measure([*LAYERDIFF, "capture", "--engine", "transformers", "--model", arguments.model, "-o", trace, *settings])
        measure([sys.executable, "-c", TO_NPZ, trace, dump])
        os.environ["HF_HUB_OFFLINE"] = "1"  # neither side waits for the network
        commands = {
            "by hand": [sys.executable, "-c", BY_HAND, dump, arguments.model],
            "layerdiff check": [*LAYERDIFF, "check", trace, "--model", arguments.model],
        }
        # They take turns, and the first round only warms the file cache.
        rounds = [[measure(command) for command in commands.values()] for _ in range(arguments.repeats + 1)][1:]
    medians = []
    for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = zip(*runs, strict=True)
        medians.append((statistics.median(seconds), statistics.median(megabytes)))
        print(f"{name:16} {medians[-1][0]:6.2f} s ({min(seconds):.2f} to {max(seconds):.2f}) {medians[-1][1]:6.0f} MB")
    time_ratio, memory_ratio = (ours / theirs for theirs, ours in zip(*medians, strict=True))
    print(f"ratio of medians: time {time_ratio:.2f} (aim: 0.33 at most), memory {memory_ratio:.2f} (aim: 0.5 at most)")


if __name__ == "__main__":
    main()
