"""`layerdiff faults`"""

from typing import Annotated

import typer

from layerdiff.cli.options import FaultsOption
from layerdiff.report.fault_list import describe_faults
from layerdiff.report.terminal import print_text


def command(
    name: Annotated[str | None, typer.Argument(metavar="[ID]", help="A fault's id, or a kind such as mask.")] = None,
    faults: FaultsOption = None,
) -> None:
    """List the faults that layerdiff can name, or explain some of them."""
    from layerdiff.api.user_faults import load_fault_files
    from layerdiff.faults.catalogue import list_descriptions

    load_fault_files(faults or ())
    print_text(describe_faults(list_descriptions(), name))
