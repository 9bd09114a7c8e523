"""Checks a tiny random model of each architecture that transformers has and layerdiff has no graph for.

    python benchmarks/any_model.py [--dtypes bfloat16 float32] [MODEL_TYPE ...]

Each runs healthy, and then with two faults: a projection of layer 0 transposed, and one of layer 2 scaled.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import layerdiff
from engines import other_architectures as others
from layerdiff.models.architectures import architectures

TOKENS = torch.arange(10, 42)[None]


def build(name, folder):
    """False where shrinking the default config gives no causal model that runs."""
    try:
        network = others.load(others.build(name, folder))
        whole, start = (network(ids, use_cache=False).logits[0, :8].float() for ids in (TOKENS, TOKENS[:, :8]))
    except Exception:
        return False
    return bool((whole - start).norm() < 0.1 * whole.norm())


def projections(network, layer):
    """The paths of the layer's wide projections that run, in order."""
    paths, hooks = [], []
    for path, module in network.named_modules():
        wide = getattr(getattr(module, "weight", None), "ndim", 0) == 2 and min(module.weight.shape) >= 32
        if wide and re.match(rf"\D*\.{layer}\.", path) and "experts." not in path and "indexer" not in path:
            hooks.append(module.register_forward_hook(lambda *_, path=path: paths.append(path)))
    network(TOKENS, use_cache=False)
    for hook in hooks:
        hook.remove()
    return paths


def find_faults(model, folder):
    """Whether the findings are at the two modules and nowhere else, and whether both causes are right."""
    network = others.load(folder)
    first, second = projections(network, 0), projections(network, 2)
    if not first or not second:
        return None, None
    others.plant(network, f"{first[0]}.weight", "transposed")
    others.plant(network, second[-1], "scaled")
    with layerdiff.capture_model(network, folder / "trace"):
        network(TOKENS, use_cache=False)
    report = layerdiff.check(folder / "trace", model, budget=20)
    labels = {node.name: node.engine_name for node in report.nodes}
    found = [
        # A module's output is also that of the modules around it that hand it on.
        all(f"{path}.".startswith(f"{labels[node]}.") for node in finding.nodes)
        for finding, path in zip(report.findings, (first[0], second[-1]), strict=False)
    ]
    kinds = [[cause.kind for cause in each.causes if cause.status == "reproduced"] for each in report.findings]
    if found != [True, True] or kinds != [["weight_layout"], ["scale"]]:
        print(f"  {first[0]}, {second[-1]}: {[(each.nodes[:3], each.title) for each in report.findings]}")
    return len(report.findings) == 2 and all(found), kinds == [["weight_layout"], ["scale"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    totals = Counter()
    for name in options.names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - set(architectures())):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if not build(name, folder):
                totals["no tiny causal model"] += 1
                continue
            try:
                model = layerdiff.load_model(folder)
            except layerdiff.InputError as error:
                totals["refused"] += 1
                print(f"{name}: {error}")
                continue
            if not model.traced:  # an alias of an architecture with a graph
                continue
            reports = [layerdiff.check(model=model, engine="transformers", dtype=each) for each in options.dtypes]
            placed, named = find_faults(model, folder)
        totals["architectures"] += 1
        totals.update(f"{each} {report.verdict}" for each, report in zip(options.dtypes, reports, strict=True))
        totals.update({"with faults": placed is not None, "both placed": bool(placed), "both named": bool(named)})
        worst = [max(report.nodes, key=lambda node: node.excess) for report in reports]
        healthy = ", ".join(
            f"{each.verdict} ({node.name} {node.excess:.2f})" for each, node in zip(reports, worst, strict=True)
        )
        print(f"{name}: {healthy}; faults placed: {placed}, named: {named}", flush=True)
    print(", ".join(f"{label}: {count}" for label, count in totals.items()))


if __name__ == "__main__":
    main()
