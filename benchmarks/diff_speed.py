"""Times `layerdiff diff` against a plain NumPy script and Polygraphy, as whole processes.

Two `.npz` files of 300 float32 tensors, 500 MB each, which differ by rounding. Polygraphy is run if it is installed.

    python benchmarks/diff_speed.py [--rounds N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

TENSORS, SHAPE = 300, (272, 1536)

WRITE = f"""
import sys, zipfile
import numpy as np
generator = np.random.default_rng(0)
with zipfile.ZipFile(sys.argv[1], "w") as first, zipfile.ZipFile(sys.argv[2], "w") as second:
    for index in range({TENSORS}):
        values = generator.standard_normal({SHAPE}, np.float32)
        rounded = values * (1 + np.float32(1e-7) * generator.standard_normal({SHAPE}, np.float32))
        for archive, array in ((first, values), (second, rounded)):
            with archive.open(f"tensor{{index}}.npy", "w") as file:
                np.save(file, array)
"""
NUMPY = """
import sys
import numpy as np
first, second = np.load(sys.argv[1]), np.load(sys.argv[2])
for name in first.files:
    a, b = first[name], second[name]
    difference = np.abs(a - b)
    l2 = np.linalg.norm(difference)
    print(name, l2, difference.max(), l2 / np.linalg.norm(b), np.allclose(a, b, atol=1e-5))
"""
# diff also gives each side's minimum, maximum and mean, and the mean difference.
SAME_FIGURES = NUMPY + "    print(a.min(), a.max(), a.mean(), b.min(), b.max(), b.mean(), difference.mean())"
POLYGRAPHY = """
import sys
import numpy as np
from polygraphy.comparator import Comparator, IterationResult, RunResults
results = RunResults([(path, [IterationResult(dict(np.load(path)))]) for path in sys.argv[1:]])
sys.exit(not Comparator.compare_accuracy(results))
"""


def measure(command: list[str]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes. This process stays small, since a child inherits its peak."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[:3]} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    commands = {"layerdiff": (["-m", "layerdiff", "diff"], rounds), "NumPy script": (["-c", NUMPY], rounds)}
    commands["  same figures"] = ["-c", SAME_FIGURES], rounds
    if find_spec("polygraphy"):
        commands["Polygraphy"] = ["-c", POLYGRAPHY], 1
    medians = {}
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder) / name) for name in ("a.npz", "b.npz")]
        subprocess.run([sys.executable, "-c", WRITE, *paths], check=True)
        os.sync()
        for name, (arguments, count) in commands.items():
            runs = [measure([sys.executable, *arguments, *paths]) for _ in range(count)]
            medians[name] = [statistics.median(column) for column in zip(*runs, strict=True)]
    own = medians["layerdiff"]
    for name, (wall, cpu, memory) in medians.items():
        print(
            f"{name:14} {wall:6.2f} s ({wall / own[0]:4.1f}×) CPU {cpu:6.2f} s ({cpu / own[1]:4.1f}×)  {memory:5.0f} MB"
        )


if __name__ == "__main__":
    main()
