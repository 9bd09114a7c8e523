"""`layerdiff probe`"""

from pathlib import Path
from typing import Any

import click

from layerdiff.cli.options import JUDGING, LENGTH, MODEL, setting
from layerdiff.cli.output import REPORT, finish, progress_bar
from layerdiff.report.files import needs_detail


@click.command()
@click.argument("url")
@MODEL
@click.option("--served-model", metavar="NAME", help="The model to ask for, where the server has several.")
@LENGTH
@setting("--timeout", 120.0, "SECONDS", "The longest wait for one reply.")
@click.option("--seed", type=int, metavar="N", help="Repeat the same seeds and nonces in each run.")
@JUDGING
@REPORT
def command(report: list[Path], **options: Any) -> None:
    """Check a running server through its HTTP API: tokens, numbers, state, sampling and the haiku test.

    Speaks llama.cpp's API, the OpenAI-compatible one and /execute. End a URL such as http://127.0.0.1:8080 in /v1 or
    /execute to pick one. --model is the file that the server loaded. A finer --precision shows smaller faults. An API
    key is read from LAYERDIFF_API_KEY.
    """
    from layerdiff.api.probe import probe

    with progress_bar() as progress:
        result = probe(detail=needs_detail(report), progress=progress, **options)
    finish(result, report)
