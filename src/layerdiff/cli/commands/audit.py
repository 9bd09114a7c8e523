"""`layerdiff audit`"""

from pathlib import Path
from typing import Any

import click

from layerdiff.cli.options import CLUSTER, INPUT, TRUST
from layerdiff.cli.output import REPORT, finish, progress_bar


@click.command()
@click.argument("converted")
@click.option("--original", required=True, metavar="MODEL", help="The model that it was converted from.")
@INPUT
@CLUSTER
@TRUST
@REPORT
def command(report: list[Path], **options: Any) -> None:
    """Compare a converted model with its source: config, weights, tokenizer and chat template.

    CONVERTED is a GGUF file, a model folder or a Hugging Face id. Also measures what the conversion costs in the
    output, on --tokens, --prompt or a built-in text.
    """
    from layerdiff.api.audit import audit

    with progress_bar() as progress:
        result = audit(progress=progress, **options)
    finish(result, report)
