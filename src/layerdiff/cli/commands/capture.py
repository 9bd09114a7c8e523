"""`layerdiff capture`"""

import sys
from typing import Any

import click

from layerdiff.cli.options import ENGINE_OPTIONS, INPUT, LENGTH, MODEL, TRUST
from layerdiff.cli.output import progress_bar
from layerdiff.finding import EXIT_STATUS
from layerdiff.report.text import counted, printable


@click.command()
@click.option("--engine", required=True, metavar="NAME", help="transformers, llama.cpp, onnx or builtin.")
@MODEL
@click.option("--output", "-o", required=True, metavar="TRACE", help="The trace folder to write.")
@INPUT
@LENGTH
@TRUST
@ENGINE_OPTIONS
def command(engine: str, **options: Any) -> None:
    """Record a trace from an engine, without checking it."""
    from layerdiff.api.capture import capture
    from layerdiff.trace.reading import read_trace

    with progress_bar() as progress:
        result = capture(engine, progress=progress, **options)
    if result.crash:
        print(printable(f"{engine} crashed ({result.crash}). {result.path} holds what came before."), file=sys.stderr)
        sys.exit(EXIT_STATUS["inconclusive"])
    trace = read_trace(result)
    sizes = counted(len(trace.records), "record"), counted(sum(map(len, trace.calls)), "token")
    print(printable(f"Wrote {result.path}: {sizes[0]} of {sizes[1]} in {counted(len(trace.calls), 'call')}."))
