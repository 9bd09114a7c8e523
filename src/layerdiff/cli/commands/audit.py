"""`layerdiff audit`"""

from typing import Annotated

import typer

from layerdiff.cli.options import ClusterOption, PromptOption, TokensOption, TrustOption
from layerdiff.cli.output import ReportOption, finish, progress_bar


def command(
    converted: Annotated[str, typer.Argument(help="A GGUF file, a model folder or a Hugging Face id.")],
    original: Annotated[str, typer.Option(metavar="MODEL", help="The model that it was converted from.")],
    tokens: TokensOption = None,
    prompt: PromptOption = None,
    cluster: ClusterOption = None,
    trust_remote_code: TrustOption = False,
    report: ReportOption = None,
) -> None:
    """Compare a converted model with its source: config, weights, tokenizer and chat template.

    Also measures what the conversion costs in the output, on --tokens, --prompt or a built-in text.
    """
    from layerdiff.api.audit import audit

    with progress_bar() as progress:
        result = audit(
            converted,
            original,
            tokens=tokens,
            prompt=prompt,
            cluster=cluster,
            trust_remote_code=trust_remote_code,
            progress=progress,
        )
    finish(result, report)
