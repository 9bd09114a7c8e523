"""Options that several commands take. Each has the name of a keyword of the function that the command calls."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from click import option

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def setting(flag: str, default: float | str, metavar: str, text: str) -> Decorator:
    """An option with a default, which gives its type."""
    return option(flag, default=default, show_default=True, metavar=metavar, help=text)


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda decorated, each: each(decorated), reversed(options), command)


MODEL = option("--model", "-m", required=True, metavar="MODEL", help="A Hugging Face id, a folder or a GGUF file.")
INPUT = _together(
    option("--tokens", metavar="IDS", help="Token ids, with ';' between forward calls: '1,2,3;4;5'."),
    option("--prompt", metavar="TEXT", help="Text for the model's tokenizer. No template is applied."),
)
LENGTH = option("--length", type=int, metavar="N", help="The number of tokens in the default input (64).")
NAMES = option(
    "--names",
    metavar="LABEL=NODE",
    multiple=True,
    help="Map your labels to nodes, as in 'blk{N}=layers.{N}.out', or give a TOML file of such pairs. Repeatable.",
)
CLUSTER = option("--cluster", metavar="ADDRESS", help="Spread the layers over this Dask scheduler's workers.")
TRUST = option("--trust-remote-code", is_flag=True, help="Let transformers run the code that comes with the model.")
FAULTS = option(
    "--faults", metavar="FILE.py", multiple=True, help="Run this file, which registers faults of your own. Repeatable."
)
JUDGING = _together(
    option("--precision", metavar="TYPE", help="The engine's working type, in place of a guess: f32, f16, bf16…"),
    option("--budget", type=float, metavar="SECONDS", help="Time for the search for causes."),
    option("--original", metavar="MODEL", help="Also compare --model with the model it was converted from."),
    TRUST,
    FAULTS,
    option("--allow", metavar="ID", multiple=True, help="Accept this fault, such as norm.epsilon. Repeatable."),
    option("--baseline", metavar="FILE.json", help="Mark faults as fixed, still there or new since this report."),
    option("--note", metavar="TEXT", help="What you changed, for `layerdiff history`."),
)
BUILTIN_ENGINE = _together(
    option("--context", type=int, metavar="N", help="The most tokens in a sequence (the model's own, up to 8,192)."),
    option("--threads", type=int, metavar="N", help="The number of threads (one a core, up to 16)."),
    option("--device", metavar="NAME", help="Where to run: cpu or cuda (cpu)."),
    option("--fault", metavar="ID", help="Plant this fault of the catalogue: ID, or ID:NAME=VALUE."),
    FAULTS,
)
ENGINE_OPTIONS = _together(
    option("--dtype", metavar="TYPE", help="transformers: float32, float16 or bfloat16 (the checkpoint's own)."),
    option("--attention", metavar="NAME", help="transformers: eager, sdpa or another implementation."),
    option("--device", metavar="NAME", help="Where the engine runs. With cuda, so does the replay."),
    option("--cache/--no-cache", default=True, help="transformers, onnx: with no cache, all tokens run in one call."),
    option("--llama-cpp", metavar="DIR", help="llama.cpp: where it is built or installed."),
    option("--flash-attention/--no-flash-attention", default=None, help="llama.cpp: use flash attention."),
    option("--cache-type-k", metavar="TYPE", help="llama.cpp: the type of cached keys, such as f16 or q8_0."),
    option("--cache-type-v", metavar="TYPE", help="llama.cpp: the type of cached values."),
    option("--gpu-layers", type=int, metavar="N", help="llama.cpp: the number of layers on the GPU."),
    option("--threads", type=int, metavar="N", help="The engine's number of threads."),
    option("--batch-size", type=int, metavar="N", help="llama.cpp: the most tokens that it computes at once."),
    option("--onnx", metavar="FILE", help="onnx: the export (the one in the model's folder)."),
    option("--fault", metavar="ID", help="builtin: plant this fault of the catalogue: ID, or ID:NAME=VALUE."),
)
