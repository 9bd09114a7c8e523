"""How much longer a check takes when it has a cause to name, as whole processes on SmolLM2-135M and 48 tokens.

python benchmarks/naming_speed.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from engines.plain_engine import thin
from engines.planted import FAULTS
from layerdiff.inputs.default import default_run
from layerdiff.models.model import load_model
from scoring import run_engine

CASES = (
    ("rope_neighbours", "float32"),
    ("epsilon_1e-6_for_1e-5", "float32"),
    ("orch_weights_read_in_out", "float16_per_operation"),
    ("position_zero_in_decode", "float16_per_operation"),
    ("score_scale_7_percent", "bfloat16_per_operation"),
    ("relu_in_layer_1", "bfloat16_per_operation"),
)


def timed(dump, model, scratch):
    """Seconds, and the causes that were reproduced."""
    trace, report = scratch / "trace.npz", scratch / "report.json"
    np.savez(trace, **dump)
    start = time.perf_counter()
    command = [sys.executable, "-m", "layerdiff", "check", trace, "--model", model.files.path, "--report", report]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
    seconds = time.perf_counter() - start
    causes = [cause for finding in json.loads(report.read_text())["findings"] for cause in finding["causes"]]
    return seconds, [cause["id"] for cause in causes if cause["status"] == "reproduced"]


def main():
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    calls = default_run(model, 48).as_calls()
    with tempfile.TemporaryDirectory() as scratch:
        for name, rounding in CASES:
            dumps = [
                run_engine(model.files.path, *faults, rounding=rounding, calls=calls) for faults in ((), [FAULTS[name]])
            ]
            for density in ("full", "logits"):
                (healthy, _), (faulty, causes) = (timed(thin(dump, density), model, Path(scratch)) for dump in dumps)
                print(
                    f"{name:26} {rounding:23} {density:7} {healthy:4.1f} s {faulty:5.1f} s {faulty / healthy:5.1f}x",
                    *causes,
                    flush=True,
                )


if __name__ == "__main__":
    main()
