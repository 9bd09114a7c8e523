"""`layerdiff convert`"""

import click

from layerdiff.cli.options import NAMES
from layerdiff.report.terminal import print_text


@click.command()
@click.argument("source")
@click.argument("destination")
@NAMES
def command(source: str, destination: str, names: tuple[str, ...]) -> None:
    """Write a trace in another format. Nothing is overwritten.

    DESTINATION is a new NAME.npz, NAME.safetensors or folder NAME.trace.
    """
    from layerdiff.api.convert import convert

    print_text(f"Wrote {convert(source, destination, names=names)}")
