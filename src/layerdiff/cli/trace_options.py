"""Options of the commands that read traces."""

from typing import Annotated

import typer

NamesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--names",
        metavar="LABEL=NODE",
        help="Map your labels to nodes, as in 'blk{N}=layers.{N}.out', or give a TOML file of such pairs. Repeatable.",
    ),
]
