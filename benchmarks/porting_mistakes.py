"""Plants porting mistakes in transformers' Gemma, Phi-3 and mixtures of experts, and checks the healthy models too.

    python benchmarks/porting_mistakes.py [--only NAME...] [--densities full layers] [--dtypes bfloat16] [--seeds N]

Exits 1 on a false alarm or a wrong cause.
"""

import argparse
import functools
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import layerdiff

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines import tiny_models
from engines.porting_mistakes import MISTAKES
from porting import DENSITIES, thinned, traced
from scoring import grade


def main() -> int:
    models = [*tiny_models.MORE_NAMES, tiny_models.PLAIN_MIXTURE]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[*models, *MISTAKES], help="healthy models and mistakes")
    parser.add_argument("--densities", nargs="+", choices=DENSITIES, default=list(DENSITIES))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--seeds", type=int, default=5, help="inputs for each healthy model")
    parser.add_argument("--budget", type=float, default=30, help="seconds for each search")
    arguments = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    folder = functools.cache(lambda name: tiny_models.build(name, Path(scratch.name) / name))
    tally: dict[tuple[str, str], Counter[str]] = {}
    for name, dtype in product(arguments.only, arguments.dtypes):
        mistake = MISTAKES.get(name)
        model = folder(mistake.model if mistake else name)
        for seed in range(1 if mistake else arguments.seeds):
            trace = traced(model, mistake, dtype, seed)
            for density in arguments.densities:
                report = layerdiff.check(thinned(trace, density), model, budget=arguments.budget if mistake else 0)
                if mistake:
                    outcome = grade(report, {mistake.fault.partition(".")[0]})
                else:
                    outcome = "healthy" if report.verdict == "agrees" else "false alarm"
                tally.setdefault((dtype, density), Counter())[outcome] += 1
                if outcome != "healthy":
                    causes = [[f"{each.id} {each.status}" for each in finding.causes] for finding in report.findings]
                    print(f"{name}, {dtype}, {density}: {outcome} {causes}", flush=True)
    for (dtype, density), counts in tally.items():
        print(f"{dtype}, {density}: {', '.join(f'{count} {outcome}' for outcome, count in sorted(counts.items()))}")
    return int(any(counts["wrong"] or counts["false alarm"] for counts in tally.values()))


if __name__ == "__main__":
    sys.exit(main())
