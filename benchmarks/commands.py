"""Times every command, as a process and through Python, on a small and a large input, beside its baseline.

    python benchmarks/commands.py [--sizes small large]

Each figure is one run, with the files in the page cache. The other scripts here measure one aim each, more closely.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from baselines import BY_HAND, DEQUANTISE, FORWARD_ONLY, GENERATE, SAME_FIGURES, STATISTICS, TO_NPZ, TO_SAFETENSORS
from processes import LAYERDIFF, measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from engines.plain_server import running

# Neither was used to tune anything.
SIZES = {"small": ("HuggingFaceTB/SmolLM2-135M-Instruct", 11), "large": ("HuggingFaceTB/SmolLM2-360M-Instruct", 230)}

API = """
import sys, time, layerdiff

function = getattr(layerdiff, sys.argv[2])
start = time.perf_counter()
eval(f"function({sys.argv[3]})")
open(sys.argv[1], "w").write(str(time.perf_counter() - start))
"""
TO_GGUF = """
import sys
sys.path.insert(0, sys.argv[3])
import layerdiff
from engines import gguf_files

gguf_files.convert(layerdiff.load_model(sys.argv[1]).files.path, sys.argv[2], "Q8_0")
"""
NUMPY = "importing NumPy", "import numpy"


def time_one(folder, size, words, call=None, baseline=None):
    """`call` is a function's name and arguments, and `baseline` a name, a script and its arguments."""
    seconds, megabytes = measure([*LAYERDIFF, *words])
    cells = [f"`{words[0]}`", size, f"{seconds:.2f} s", f"{megabytes:.0f}", "", "", ""]
    if call:
        measure([sys.executable, "-c", API, folder / "seconds", *call])
        cells[4] = f"{float((folder / 'seconds').read_text()):.2f} s"
    if baseline:
        theirs, _ = measure([sys.executable, "-c", *baseline[1:]])
        cells[5:] = f"{baseline[0]}, {theirs:.2f} s", f"{seconds / theirs:.2f}"
    print(f"| {' | '.join(cells)} |", flush=True)


def time_size(folder, size):
    model, length = SIZES[size]
    trace, dump, file, report = (str(folder / name) for name in ("trace", "dump.npz", "model.gguf", "report.json"))
    ids = list(range(1000, 1000 + 37 * length, 37))
    tokens = ",".join(map(str, ids))
    measure([sys.executable, "-c", TO_GGUF, model, file, sys.path[0]])
    measure([*LAYERDIFF, "generate", "--model", file, "--prompt", "Once", "--max-tokens", 1])  # compiles the kernels
    measure([*LAYERDIFF, "generate", "--model", model, "--prompt", "Once", "--max-tokens", 1])

    def time(*case):
        time_one(folder, size, *case)

    time(
        ["capture", "--engine", "transformers", "--model", model, "-o", trace, "--dtype", "f32", "--tokens", tokens],
        ["capture", f"'transformers', {model!r}, {trace!r}, dtype='f32', tokens={ids}"],
        ["transformers, no capture", FORWARD_ONLY, model, "float32", tokens],
    )
    measure([sys.executable, "-c", TO_NPZ, trace, dump])
    time(
        ["check", trace, "--model", model, "--report", report],
        ["check", f"{trace!r}, {model!r}"],
        ["hooks and subtraction", BY_HAND, dump, model],
    )
    time(["diff", dump, trace], ["diff", f"{dump!r}, {trace!r}"], ["NumPy script", SAME_FIGURES, dump, dump])
    time(["show", dump], ["show", repr(dump)], ["NumPy script", STATISTICS, dump])
    copies = [str(folder / f"{index}.safetensors") for index in range(3)]
    time(
        ["convert", dump, copies[0]],
        ["convert", f"{dump!r}, {copies[1]!r}"],
        ["safetensors", TO_SAFETENSORS, dump, copies[2]],
    )
    time(
        ["audit", file, "--original", model],
        ["audit", f"{file!r}, {model!r}"],
        ["gguf, dequantising only", DEQUANTISE, file],
    )
    time(
        ["generate", "--model", model, "--prompt", "Once", "--max-tokens", length, "--ignore-eos"],
        ["generate", f"{model!r}, 'Once', max_tokens={length}, ignore_eos=True"],
        ["transformers", GENERATE, model, length],
    )
    with running([*LAYERDIFF, "serve", "--model", file]) as url:
        time(["probe", url, "--model", file], ["probe", f"{url!r}, {file!r}"])
    time(["history", *[report] * 5], ["history", f"*{[report] * 5}"], NUMPY)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    sizes = parser.parse_args().sizes
    print("| Command | Input | Process | MB | Python | Baseline | Ratio |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for words, call in ((["--help"], None), (["header"], ["header", ""]), (["faults"], ["list_faults", ""])):
            time_one(Path(scratch), "", words, call, NUMPY)
        time_one(Path(scratch), "", ["demo"], ["demo", ""])
        for size in sizes:
            (folder := Path(scratch) / size).mkdir()
            time_size(folder, size)


if __name__ == "__main__":
    main()
