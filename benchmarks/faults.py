"""Plants faults in engines that share no code with the catalogue, and prints how many are found and named.

    python benchmarks/faults.py [--jobs 2] [--only PATTERN] [--real-every 6] [--tiny] [--opaque ordered]

Each fault runs once, on a model and a precision that it gets by rotation, and is checked at three densities.
With --opaque, each tensor gets a name such as `t17`, and its axes are shuffled. With `unordered` the tensors are too.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import zlib
from collections import Counter
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the jobs run side by side
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import layerdiff
from disguises import opaque, with_shuffled_axes
from engines import tiny_models
from engines.patched_transformers import PATCHES
from engines.plain_engine import thin, varied_calls
from engines.planted import FAULTS
from engines.settings import read_settings
from layerdiff.models.files import open_files
from scoring import blamed, grade, kinds_of, model_file, run_engine

REAL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TINY = ("qwen2", "qwen3", "gpt2", "llama3", "mistral", "llama")
ROUNDINGS = {"float32": "float32", "float16": "float16_per_operation", "bfloat16": "bfloat16_per_operation"}
DENSITIES = {"full": "Every node", "layers": "Layer outputs", "logits": "Logits only"}


def rotated(items, by):
    items = list(items)
    return items and items[by % len(items) :] + items[: by % len(items)]


def list_cases(folders, real_every):
    """(engine, fault, model, dtype) for every fault, then for healthy engines."""
    reals = [name for name in REAL if name in folders]
    for index, (name, fault) in enumerate(FAULTS.items()):
        real = rotated(reals, index // real_every) if index % real_every == 0 and fault.kind != "dequantization" else []
        options = (
            (model, dtype)
            for model in (*real, *rotated(TINY, index), "overflowing")
            for dtype in rotated(ROUNDINGS, index + index // real_every)
            if model_file(fault, folders[model], ROUNDINGS[dtype])
        )
        yield ("plain", name, *next(options))
    for index, (name, patch) in enumerate(PATCHES.items()):
        real = reals if index % 3 == 0 else ()
        model = next(each for each in (*real, *rotated(TINY, index)) if model_type(folders[each]) in patch.model_types)
        yield "transformers", name, model, rotated(ROUNDINGS, index + index // 3)[0]
    for model in (*reals, *TINY[:2]):
        yield from ((engine, None, model, dtype) for engine in ("plain", "transformers") for dtype in ROUNDINGS)


def model_type(folder):
    return open_files(folder).config.get("model_type")


def run_transformers(folder, patch, dtype):
    """The dump of a patched model, in the plain engine's form."""
    import contextlib

    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache
    from transformers.utils import logging

    from layerdiff.analysis.binding import bind

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), attn_implementation="eager")
    cache = DynamicCache()
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch) / "trace"
        planted = patch.applied(model) if patch else contextlib.nullcontext()
        with planted, layerdiff.capture_model(model, trace), torch.no_grad():
            for call in varied_calls(model.config.vocab_size, seed=0):
                model(torch.tensor([call]), past_key_values=cache, use_cache=True)
        binding = bind(layerdiff.read_trace(trace), layerdiff.load_model(folder))
        dump = {"tokens": binding.run.tokens, "steps": binding.run.calls}
        for name, each in binding.observed.items():
            values = each.load()
            dump[name] = values if each.node.width else np.stack(np.split(values, each.node.heads, axis=1))
    return dump


def run_case(job):
    (engine, name, model_name, dtype), folder, densities, naming = job
    fault = name and (FAULTS if engine == "plain" else PATCHES)[name]
    if engine == "plain":
        model = model_file(fault, folder, ROUNDINGS[dtype]) if fault else folder
        dump = run_engine(folder, *[fault] * bool(fault), rounding=ROUNDINGS[dtype], model=model)
    else:
        model, dump = folder, run_transformers(folder, fault, dtype)
    grades = {}
    for density in densities:
        trace = thin(dump, density)
        if naming:
            shuffled = with_shuffled_axes(trace, read_settings(folder).head_size, seed=zlib.crc32(str(name).encode()))
            trace, _ = opaque(shuffled, ordered=naming == "ordered")
        try:
            report = layerdiff.check(trace, model)
        except layerdiff.InputError:
            grades[density] = "refused"
            continue
        grades[density] = grade(report, kinds_of(fault)) if fault else report.verdict
        if fault and density == "full" and any(each.rpartition(".")[2] not in fault.roles for each in blamed(report)):
            grades["misplaced"] = "misplaced"
    return (engine, name, model_name, dtype), grades


def print_table(title, results, densities):
    print(f"\n{title}: {len(results)}\n")
    print("| Trace | Detected | Cause named | Wrong cause given as reproduced |\n|---|---|---|---|")
    for density in densities:
        counts = Counter(grades[density] for _, grades in results)
        detected = counts["named"] + counts["detected"] + counts["wrong"]
        shares = (f"{count} ({count / len(results):.0%})" for count in (detected, counts["named"]))
        print(f"| {DENSITIES[density]} | {' | '.join(shares)} | {counts['wrong']} |")
    print(f"\nWith another operation blamed, on every node: {sum('misplaced' in grades for _, grades in results)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", default="", help="run the cases whose description matches this pattern")
    parser.add_argument("--real-every", type=int, default=6, help="every nth fault runs on real weights")
    parser.add_argument("--every", type=int, default=1, help="run every nth case, and all the healthy ones")
    parser.add_argument("--tiny", action="store_true", help="use no real weights")
    parser.add_argument("--densities", type=lambda text: text.split(","), default=list(DENSITIES))
    parser.add_argument("--opaque", choices=("ordered", "unordered"), help="hide the names and shuffle the axes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: tiny_models.build(name, Path(scratch) / name) for name in (*TINY, "overflowing")}
        folders |= {name: open_files(name).path for name in REAL if not arguments.tiny}
        cases = [case for case in list_cases(folders, arguments.real_every) if re.search(arguments.only, str(case))]
        cases = [case for index, case in enumerate(cases) if index % arguments.every == 0 or not case[1]]
        results = []
        with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
            jobs = [(case, folders[case[2]], arguments.densities, arguments.opaque) for case in cases]
            for case, grades in pool.imap_unordered(run_case, jobs):
                print(*case, *grades.values(), flush=True)
                results.append((case, grades))
    faulty = [each for each in results if each[0][1]]
    groups = {
        "All faults": faulty,
        "On real weights": [each for each in faulty if each[0][2] in REAL],
    }
    for title, group in groups.items():
        if group:
            print_table(title, group, arguments.densities)
    healthy = Counter(verdict for case, grades in results if not case[1] for verdict in grades.values())
    print(f"\nHealthy checks: {dict(healthy)}")


if __name__ == "__main__":
    main()
