"""`layerdiff demo`"""

import shlex
import sys
from pathlib import Path

import click

from layerdiff.cli.output import REPORT, finish, progress_bar
from layerdiff.finding import EXIT_STATUS


@click.command()
@click.option("--mend", metavar="FAULT", multiple=True, help="Switch off epsilon, rope or heads. Repeatable.")
@REPORT
def command(mend: tuple[str, ...], report: list[Path]) -> None:
    """Check a bundled, deliberately faulty engine on a real model.

    Downloads SmolLM2-135M-Instruct (270 MB) once. Exits with 0 when it finds the faults, and no others.
    """
    from layerdiff.api.demo import MODEL, demo, engine_command, found_the_faults

    print("$", shlex.join(["layerdiff", "check", "--model", MODEL, "--", *engine_command(mend)]), flush=True)
    with progress_bar() as progress:
        result = demo(mend=mend, report=report, progress=progress)
    if found_the_faults(result, mend):
        finish(result, [], status=0)
    print("The report below does not name exactly the faults that were planted.", file=sys.stderr)
    finish(result, [], status=EXIT_STATUS["inconclusive"])
