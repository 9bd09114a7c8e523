"""Options that several commands take."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from layerdiff.capturing.options import EngineOptions

ModelOption = Annotated[
    str, typer.Option("--model", "-m", metavar="MODEL", help="A Hugging Face id, a model folder or a GGUF file.")
]
TokensOption = Annotated[
    str | None, typer.Option("--tokens", metavar="IDS", help="Token ids, with ';' between forward calls: '1,2,3;4;5'.")
]
PromptOption = Annotated[
    str | None, typer.Option("--prompt", metavar="TEXT", help="Text for the model's tokenizer. No template is applied.")
]
LengthOption = Annotated[
    int | None, typer.Option("--length", metavar="N", help="The number of tokens in the default input (64).")
]
ClusterOption = Annotated[
    str | None,
    typer.Option("--cluster", metavar="ADDRESS", help="Spread the layers over this Dask scheduler's workers."),
]
BudgetOption = Annotated[
    float | None, typer.Option("--budget", metavar="SECONDS", help="Time for the search for causes.")
]
OriginalOption = Annotated[
    str | None,
    typer.Option("--original", metavar="MODEL", help="Also compare --model with the model it was converted from."),
]
AllowOption = Annotated[
    list[str] | None, typer.Option("--allow", metavar="ID", help="Accept this fault, such as norm.epsilon. Repeatable.")
]
BaselineOption = Annotated[
    Path | None,
    typer.Option("--baseline", metavar="FILE.json", help="Mark faults as fixed, still there or new since this report."),
]
NoteOption = Annotated[
    str | None, typer.Option("--note", metavar="TEXT", help="What you changed, for `layerdiff history`.")
]
TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let transformers run the code that comes with the model.")
]
FaultsOption = Annotated[
    list[Path] | None,
    typer.Option("--faults", metavar="FILE.py", help="Run this file, which registers faults of your own. Repeatable."),
]

_ENGINE_OPTIONS = {
    "dtype": typer.Option(metavar="TYPE", help="transformers: float32, float16 or bfloat16 (the checkpoint's own)."),
    "attention": typer.Option(metavar="NAME", help="transformers: eager, sdpa or another implementation."),
    "device": typer.Option("--device", metavar="NAME", help="Where the engine runs. With cuda, so does the replay."),
    "cache": typer.Option(help="transformers, onnx: with no cache, all tokens run in one call.", show_default=False),
    "llama_cpp": typer.Option(metavar="DIR", help="llama.cpp: where it is built or installed."),
    "flash_attention": typer.Option(help="llama.cpp: use flash attention."),
    "cache_type_k": typer.Option(metavar="TYPE", help="llama.cpp: the type of cached keys, such as f16 or q8_0."),
    "cache_type_v": typer.Option(metavar="TYPE", help="llama.cpp: the type of cached values."),
    "gpu_layers": typer.Option(metavar="N", help="llama.cpp: the number of layers on the GPU."),
    "threads": typer.Option(metavar="N", help="The engine's number of threads."),
    "batch_size": typer.Option(metavar="N", help="llama.cpp: the most tokens that it computes at once."),
    "onnx": typer.Option("--onnx", metavar="FILE", help="onnx: the export (the one in the model's folder)."),
    "fault": typer.Option(metavar="ID", help="builtin: plant this fault of the catalogue: ID, or ID:NAME=VALUE."),
}


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer one option for each field of `EngineOptions`, in place of the command's `**engine_options`."""
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    annotated: Any = Annotated
    added = [
        inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=each.default,
            annotation=annotated[each.type, _ENGINE_OPTIONS[each.name]],
        )
        for each in fields(EngineOptions)
    ]
    vars(command)["__signature__"] = signature.replace(parameters=own + added)
    command.__annotations__ = {each.name: each.annotation for each in own + added}
    return command
