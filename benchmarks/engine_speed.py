"""The built-in engine beside llama.cpp, on the same files and threads, in tokens a second.

    python benchmarks/engine_speed.py LLAMA_BENCH MODEL.gguf... [--threads 2] [--rounds 3]

The two take turns, and each figure is the median of the rounds. Decode is 128 tokens from an empty cache; ours
includes greedy sampling and the text, which llama-bench leaves out. Prefill is 512 tokens. "Memory" is the rate at
which NumPy reads a large array on as many threads, measured in each round, since other tenants of a host move it.
"""

import argparse
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

import layerdiff

DECODE, PREFILL = 128, 512


def time_llama_cpp(program, path, threads):
    command = [program, "-m", path, "-t", threads, "-n", DECODE, "-p", PREFILL, "-r", 1, "-o", "json"]
    results = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return [next(each["avg_ts"] for each in results if each[size]) for size in ("n_gen", "n_prompt")]


def time_builtin(engine):
    ids = np.random.default_rng(0).integers(engine.model.vocabulary, size=PREFILL).tolist()
    decode = layerdiff.generate(engine, ids[:1], max_tokens=DECODE + 1, ignore_eos=True).decode_seconds
    return DECODE / decode, PREFILL / layerdiff.generate(engine, ids, max_tokens=1).prefill_seconds


def time_memory(threads):
    parts = np.ones((threads, (512 << 20) // threads // 8), np.uint64)
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(np.max, [*parts] * 4))
        return 4 * parts.nbytes / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(
        "| File | Decode | llama.cpp | Ratio (by round) | Weights read, GB/s | Memory, GB/s "
        "| Prefill | llama.cpp | Ratio |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for path in options.models:
        engine = layerdiff.load_engine(path, threads=options.threads)
        layerdiff.generate(engine, [0] * 128, max_tokens=2)  # llama-bench warms up too
        rounds = [
            (
                time_memory(options.threads),
                *time_builtin(engine),
                *time_llama_cpp(options.llama_bench, path, options.threads),
            )
            for _ in range(options.rounds)
        ]
        memory, decode, prefill, their_decode, their_prefill = map(median, zip(*rounds, strict=True))
        ratios = [ours / theirs for _, ours, _, theirs, _ in rounds]
        size = sum(tensor.size for tensor in engine.model.store.tensors.values())
        print(
            f"| {path.stem} | {decode:.0f} | {their_decode:.0f} | {decode / their_decode:.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {decode * size / 1e9:.0f} | {memory / 1e9:.0f} "
            f"| {prefill:,.0f} | {their_prefill:,.0f} | {prefill / their_prefill:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
