"""Captures whole tensors from an unpatched llama.cpp, which runs in a child process."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from layerdiff import limits
from layerdiff.capturing.child import running
from layerdiff.capturing.llama_cpp.builds import Build, find_build
from layerdiff.capturing.llama_cpp.compiling import bridge_for
from layerdiff.capturing.options import EngineOptions, usable_cores
from layerdiff.dialects.llama_cpp.rounding import CACHE_FORMATS
from layerdiff.dialects.uncaptured import UNCAPTURED_LOGITS
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.progress import Progress, silent
from layerdiff.trace.folder import DATA, INDEX
from layerdiff.trace.recorder import Recorder

OPTIONS = {"llama_cpp", "flash_attention", "cache_type_k", "cache_type_v", "gpu_layers", "threads", "batch_size"}

_BATCH_SIZE = 512  # llama.cpp's own default for one evaluation of its graph
_OUTPUTS = 8  # logits for each call: enough to judge, and fewer than a prefill has, as in real use
_MOST_DEFAULT_THREADS = 8
_REFUSED, _CANNOT_WRITE, _CANNOT_LOAD = 2, 4, 127


def capture(model: Model, run: Run, output: Path, options: EngineOptions, progress: Progress = silent) -> str:
    """Write a trace of `run`, and the logits of a second run without capture. Returns how it crashed, or ""."""
    return run_bridge(model, run, output, options, progress, captured=True, uncaptured=True)


def run_bridge(
    model: Model,
    run: Run,
    output: Path,
    options: EngineOptions,
    progress: Progress = silent,
    *,
    captured: bool,
    uncaptured: bool,
) -> str:
    """Run the input with capture, without it, or both, on one load of the model."""
    _check(model, options)
    build = find_build(options.llama_cpp)
    program = bridge_for(build, progress)
    size = min(options.batch_size or _BATCH_SIZE, limits.TOKENS.most)  # the bridge reads it as a C int
    # llama.cpp would split a longer call in the same way, but unseen.
    calls = [call[start : start + size] for call in run.as_calls() for start in range(0, len(call), size)]
    settings = _settings(build, options) | {
        "model": re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-00001", str(model.files.path)),  # it wants the first shard
        "index": output / INDEX,
        "data": output / DATA,
        "batch_size": size,
        "captured": int(captured),
        "uncaptured": UNCAPTURED_LOGITS if uncaptured else None,
    }
    Recorder(output, engine="llama.cpp", library=str(build.libraries[0].resolve())).close()
    command = [str(program), *(f"{key}={value}" for key, value in settings.items() if value is not None)]
    steps = len(calls) * (captured + uncaptured)
    status, finished, log = _execute(command, _environment(build), calls, steps, progress)
    if status == _REFUSED:
        raise InputError(
            f"llama.cpp refused {model.name} or its settings ({log or 'no message'}). "
            "Change the options, or examine the file with `layerdiff audit`."
        )
    if status == _CANNOT_WRITE:
        raise InputError(f"The trace {output} could not be written. Free some disk space, or use a shorter input.")
    if status == _CANNOT_LOAD and not finished:
        raise InputError(f"The libraries of llama.cpp do not load ({log}). Build or install it again.")
    if not status:
        return ""
    how = f"was stopped by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    where = f"in forward call {finished % len(calls)}"
    if finished >= steps:
        where = "after its last forward call"
    elif finished >= len(calls):
        where += " of the run without capture"
    return f"llama.cpp {how} {where}" + (f": {log}" if log else "")


def _check(model: Model, options: EngineOptions) -> None:
    if not model.files.is_gguf:
        raise InputError(
            f"llama.cpp runs GGUF files, and {model.name} is not one. "
            "Convert it, then pass the file as --model and its source as --original."
        )
    for cache_type in (options.cache_type_k, options.cache_type_v):
        if cache_type is not None and cache_type not in CACHE_FORMATS:
            raise InputError(f"Unknown cache type {cache_type!r}. Use one of {', '.join(CACHE_FORMATS)}.")


def _settings(build: Build, options: EngineOptions) -> dict[str, object]:
    libraries = build.libraries[0].parent
    return {
        "libraries": libraries,
        "programs": libraries.parent / "bin",
        "flash_attention": None if options.flash_attention is None else int(options.flash_attention),
        "cache_type_k": options.cache_type_k,
        "cache_type_v": options.cache_type_v,
        "gpu_layers": options.gpu_layers,
        "threads": options.threads or min(usable_cores(), _MOST_DEFAULT_THREADS),
        "outputs": _OUTPUTS,
    }


def _environment(build: Build) -> dict[str, str]:
    # The libraries of a copied build still name the old folder, and would run its kernels in place of their own.
    search_path = os.pathsep.join(filter(None, (str(build.libraries[0].parent), os.environ.get("LD_LIBRARY_PATH"))))
    # ggml would attach a debugger to print its backtrace.
    return {"GGML_NO_BACKTRACE": "1", **os.environ, "LD_LIBRARY_PATH": search_path}


def _execute(
    command: list[str], environment: dict[str, str], calls: list[list[int]], steps: int, progress: Progress
) -> tuple[int, int, str]:
    """The exit status, the number of forward calls that ended, and the last errors that llama.cpp printed."""
    with tempfile.TemporaryFile("w+") as tokens, tempfile.TemporaryFile("w+", errors="replace") as log:
        tokens.writelines(f"{len(call)} {' '.join(map(str, call))}\n" for call in calls)
        tokens.seek(0)
        progress("Running llama.cpp", 0)
        finished = 0
        with running(command, stdin=tokens, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            for line in process.stdout or ():
                finished += line.endswith(b"captured\n")  # a build under repair prints lines of its own
                progress("Running llama.cpp", finished / steps)
        log.seek(0)
        lines = [line.strip()[:300] for line in log if line.strip()]
    return process.returncode, finished, "; ".join(lines[-3:])
