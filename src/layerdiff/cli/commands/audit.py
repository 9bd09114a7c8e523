"""`layerdiff audit`"""

from typing import Annotated

import typer

from layerdiff.cli.options import ClusterOption, PromptOption, TokensOption
from layerdiff.cli.output import ReportOption, finish, progress_bar


def command(
    converted: Annotated[str, typer.Argument(help="A GGUF file, a model folder or a Hugging Face id.")],
    original: Annotated[str, typer.Option(metavar="MODEL", help="The model that it was converted from.")],
    tokens: TokensOption = None,
    prompt: PromptOption = None,
    cluster: ClusterOption = None,
    report: ReportOption = None,
) -> None:
    """Compare a converted model with its source: config, weights, tokenizer and chat template.

    Also measures what the conversion costs in the output, on --tokens, --prompt or a built-in text.
    """
    from layerdiff.api.audit import audit

    with progress_bar() as progress:
        result = audit(converted, original, tokens=tokens, prompt=prompt, cluster=cluster, progress=progress)
    finish(result, report)
