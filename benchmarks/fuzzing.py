"""Feeds each parser damaged input, and counts what ends in anything but a result or a refusal. Linux only.

python benchmarks/fuzzing.py --seconds 120 [--first-seed N] [TARGET ...]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fuzzing.targets import build_targets
from fuzzing.trials import run_trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", help="all of them by default")
    parser.add_argument("--seconds", type=float, default=120, help="CPU time, shared evenly among the targets")
    parser.add_argument("--first-seed", type=int, default=1000, help="the tests use the seeds from 0")
    options = parser.parse_args()
    total: Counter[str] = Counter()
    places, slowest = set(), 0.0
    with tempfile.TemporaryDirectory() as folder:
        targets = build_targets(Path(folder))
        names = options.targets or list(targets)
        for name in names:
            counts: Counter[str] = Counter()
            stop = time.process_time() + options.seconds / len(names)
            while (started := time.process_time()) < stop:
                seed = options.first_seed + counts.total()
                trial = run_trial(targets[name], f"{name} {seed}")
                slowest = max(slowest, time.process_time() - started)
                counts[trial.outcome] += 1
                place = next((line for line in trial.detail.splitlines()[::-1] if "File " in line), trial.detail)
                if trial.outcome == "failed" and place not in places:
                    places.add(place)
                    print(f"--- {name}, seed {seed}\n{trial.detail[-1200:]}")
            print(f"{name:24} {dict(sorted(counts.items()))}", flush=True)
            total += counts
    print(f"{total.total():,} inputs: {dict(sorted(total.items()))}. The slowest took {slowest:.1f} s.")
    sys.exit(bool(total["failed"]))


if __name__ == "__main__":
    main()
