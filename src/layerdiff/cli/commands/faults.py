"""`layerdiff faults`"""

import click

from layerdiff.cli.options import FAULTS
from layerdiff.report.terminal import print_text


@click.command()
@click.argument("name", required=False, metavar="[ID]")
@FAULTS
def command(name: str | None, faults: tuple[str, ...]) -> None:
    """List the faults that layerdiff can name, or explain one ID, or a kind such as mask."""
    from layerdiff.api.user_faults import load_fault_files
    from layerdiff.faults.catalogue import list_descriptions
    from layerdiff.report.fault_list import describe_faults

    load_fault_files(faults)
    print_text(describe_faults(list_descriptions(), name))
