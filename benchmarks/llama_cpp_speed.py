"""What capture from llama.cpp costs, and how a whole check compares with llama.cpp's own conversion check.

    python benchmarks/llama_cpp_speed.py MODEL.gguf --llama-cpp BUILD --sources LLAMA_CPP_SOURCES --tools PREFIX/bin

Every figure is the median over whole processes, which take turns. A first round builds the bridge and is left out.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from layerdiff.capturing.llama_cpp import run_bridge
from layerdiff.capturing.options import EngineOptions
from layerdiff.inputs.default import default_run
from layerdiff.models.files import open_files
from layerdiff.models.model import load_model


def measure(work):
    """Seconds on the clock, and of CPU in child processes."""

    def now():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    start = now()
    work()
    return [stop - begin for begin, stop in zip(start, now(), strict=True)]


def compare(title, baseline, ours, repeats):
    rounds = [measure(baseline) + measure(ours) for _ in range(repeats + 1)][1:]
    base_clock, base_cpu, clock, cpu = map(statistics.median, zip(*rounds, strict=True))
    print(title)
    print(f"  clock {clock:6.2f} s against {base_clock:6.2f} s: {clock / base_clock:.2f} times")
    print(f"  CPU   {cpu:6.2f} s against {base_cpu:6.2f} s: {cpu / base_cpu:.2f} times", flush=True)


def compare_capture(arguments, folder):
    model = load_model(arguments.model)
    run, options = default_run(model), EngineOptions(llama_cpp=arguments.llama_cpp, threads=arguments.threads)

    def bridge(captured):
        with tempfile.TemporaryDirectory(dir=folder) as trace:
            if crash := run_bridge(model, run, Path(trace), options, captured=captured, uncaptured=not captured):
                sys.exit(crash)

    title = f"Capture of {len(run)} tokens in {len(run.call_lengths)} calls, against the same run without capture"
    compare(title, lambda: bridge(False), lambda: bridge(True), 3 * arguments.repeats)


def compare_check(arguments, folder):
    original, threads = open_files(arguments.original).path, arguments.threads
    scripts = arguments.sources.resolve() / "examples" / "model-conversion" / "scripts"
    environment = os.environ | {"MODEL_PATH": str(original), "CONVERTED_MODEL": str(arguments.model.resolve())}

    def run(*command, statuses=(0,)):
        result = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, check=False)
        if result.returncode not in statuses:
            sys.exit(f"{command} failed:\n{(result.stdout + result.stderr)[-2000:].decode(errors='replace')}")

    def theirs():
        """The steps of `make causal-verify-logits`, without its build. The last fails a correct 4-bit file."""
        run(sys.executable, scripts / "causal" / "run-org-model.py", "--device", "cpu")
        debug = arguments.tools.resolve() / "llama-debug"
        run(debug, "-m", arguments.model.resolve(), "-p", "Hello, my name is", "--save-logits", "-t", threads)
        run(sys.executable, scripts / "causal" / "compare-logits.py")
        run(sys.executable, scripts / "utils" / "check-nmse.py", "-m", original, statuses=(0, 1))

    def ours():
        engine = ["--engine", "llama.cpp", "--llama-cpp", arguments.llama_cpp.resolve(), "--threads", threads]
        program = Path(sys.executable).with_name("layerdiff")
        run(program, "check", *engine, "--model", arguments.model.resolve(), "--original", arguments.original)

    compare(
        "check --engine llama.cpp --original, against llama.cpp's conversion check", theirs, ours, arguments.repeats
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--original", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument(
        "--sources", type=Path, help="holds examples/model-conversion; without it, only capture is timed"
    )
    parser.add_argument("--tools", type=Path, help="holds llama-debug")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.sources and not arguments.tools:
        parser.error("--sources needs --tools")
    with tempfile.TemporaryDirectory() as folder:
        compare_capture(arguments, folder)
        if arguments.sources:
            compare_check(arguments, folder)


if __name__ == "__main__":
    main()
