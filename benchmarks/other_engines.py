"""Checks a real model in ONNX Runtime and in mlx-lm, healthy and with a fault planted in each.

pip install 'layerdiff[onnx,torch]' mlx-lm 'mlx[cpu]'
python benchmarks/other_engines.py [MODEL]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import layerdiff

EXAMPLES = Path(__file__).parents[1] / "examples" / "other_engines"


def onnx_runtime(model, fault, folder):
    export = [sys.executable, "-W", "ignore", EXAMPLES / "export_onnx.py", model, folder / "model.onnx", *fault]
    subprocess.run(export, check=True, capture_output=True)
    return {"engine": "onnx", "onnx": folder}


def mlx_lm(model, fault, folder):
    return {"command": [sys.executable, str(EXAMPLES / "run_mlx_lm.py"), model, *fault]}


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    right = True
    for engine, planted in ((onnx_runtime, "rope_frequency.base"), (mlx_lm, "rope_pairing.adjacent")):
        for fault in ([], ["--fault"]):
            with tempfile.TemporaryDirectory() as folder:
                source, started = engine(model, fault, Path(folder)), time.monotonic()
                report = layerdiff.check(model=model, **source)
            causes = [cause for finding in report.findings for cause in finding.proven]
            named = ", ".join(f"{cause.id} {cause.params or ''}".strip() for cause in causes)
            worst = "" if fault else f"worst excess {max(node.excess for node in report.nodes):.2f}"
            print(f"{engine.__name__}: {report.verdict} · {report.summary} · {named}{worst}", end=" · ")
            print(f"{time.monotonic() - started:.0f} s", flush=True)
            found = len(report.findings) == 1 and [cause.id for cause in causes] == [planted]
            right &= found if fault else report.verdict == "agrees"
    sys.exit(not right)


if __name__ == "__main__":
    main(*sys.argv[1:])
