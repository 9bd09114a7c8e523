"""`layerdiff capture`"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from layerdiff.cli.options import (
    LengthOption,
    ModelOption,
    PromptOption,
    TokensOption,
    TrustOption,
    with_engine_options,
)
from layerdiff.cli.output import progress_bar
from layerdiff.finding import EXIT_STATUS
from layerdiff.report.text import counted, printable


@with_engine_options
def command(
    engine: Annotated[str, typer.Option(metavar="NAME", help="transformers, llama.cpp, onnx or builtin.")],
    model: ModelOption,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="TRACE", help="The trace folder to write.")],
    tokens: TokensOption = None,
    prompt: PromptOption = None,
    length: LengthOption = None,
    trust_remote_code: TrustOption = False,
    **engine_options: Any,
) -> None:
    """Record a trace from an engine, without checking it."""
    from layerdiff.api.capture import capture
    from layerdiff.trace.reading import read_trace

    with progress_bar() as progress:
        result = capture(
            engine,
            model,
            output,
            tokens=tokens,
            prompt=prompt,
            length=length,
            trust_remote_code=trust_remote_code,
            progress=progress,
            **engine_options,
        )
    if result.crash:
        print(printable(f"{engine} crashed ({result.crash}). {result.path} holds what came before."), file=sys.stderr)
        sys.exit(EXIT_STATUS["inconclusive"])
    trace = read_trace(result)
    sizes = counted(len(trace.records), "record"), counted(sum(map(len, trace.calls)), "token")
    print(printable(f"Wrote {result.path}: {sizes[0]} of {sizes[1]} in {counted(len(trace.calls), 'call')}."))
