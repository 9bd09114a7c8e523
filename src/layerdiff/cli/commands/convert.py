"""`layerdiff convert`"""

from pathlib import Path
from typing import Annotated

import typer

from layerdiff.cli.trace_options import NamesOption
from layerdiff.report.terminal import print_text


def command(
    source: Annotated[Path, typer.Argument(help="A trace, in any format.")],
    destination: Annotated[Path, typer.Argument(help="A new NAME.npz, NAME.safetensors or folder NAME.trace.")],
    names: NamesOption = None,
) -> None:
    """Write a trace in another format. Nothing is overwritten."""
    from layerdiff.api.convert import convert

    print_text(f"Wrote {convert(source, destination, names=names)}")
