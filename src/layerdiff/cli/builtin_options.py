"""What `generate` and `serve` share."""

import sys
from typing import Annotated

import typer

from layerdiff.report.text import printable

ContextOption = Annotated[
    int | None, typer.Option(metavar="N", help="The most tokens in a sequence (the model's own, up to 8,192).")
]
ThreadsOption = Annotated[int | None, typer.Option(metavar="N", help="The number of threads (one a core, up to 16).")]
DeviceOption = Annotated[str | None, typer.Option("--device", metavar="NAME", help="Where to run: cpu or cuda (cpu).")]
FaultOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Plant this fault of the catalogue: ID, or ID:NAME=VALUE.")
]


def announce_fault(planted: str) -> None:
    if planted:
        print(printable(f"Planted {planted}"), file=sys.stderr)
