"""`layerdiff demo`"""

import shlex
import sys
from typing import Annotated

import typer

from layerdiff.cli.output import ReportOption, finish, progress_bar
from layerdiff.finding import EXIT_STATUS


def command(
    mend: Annotated[
        list[str] | None, typer.Option(metavar="FAULT", help="Switch off epsilon, rope or heads. Repeatable.")
    ] = None,
    report: ReportOption = None,
) -> None:
    """Check a bundled, deliberately faulty engine on a real model.

    Downloads SmolLM2-135M-Instruct (270 MB) once. Exits with 0 when it finds the faults, and no others.
    """
    from layerdiff.api.demo import MODEL, demo, engine_command, found_the_faults

    mended = mend or []
    print("$", shlex.join(["layerdiff", "check", "--model", MODEL, "--", *engine_command(mended)]), flush=True)
    with progress_bar() as progress:
        result = demo(mend=mended, report=report, progress=progress)
    if found_the_faults(result, mended):
        finish(result, None, status=0)
    print("The report below does not name exactly the faults that were planted.", file=sys.stderr)
    finish(result, None, status=EXIT_STATUS["inconclusive"])
