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
from importlib.util import find_spec
from pathlib import Path

from baselines import NUMPY_DIFF, POLYGRAPHY, SAME_FIGURES
from processes import measure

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    commands = {"layerdiff": (["-m", "layerdiff", "diff"], rounds), "NumPy script": (["-c", NUMPY_DIFF], rounds)}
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
    for name, (seconds, megabytes) in medians.items():
        print(f"{name:14} {seconds:6.2f} s ({seconds / medians['layerdiff'][0]:4.1f}×) {megabytes:5.0f} MB")


if __name__ == "__main__":
    main()
