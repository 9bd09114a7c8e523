"""`layerdiff probe`"""

from typing import Annotated

import typer

from layerdiff.cli.options import (
    AllowOption,
    BaselineOption,
    BudgetOption,
    FaultsOption,
    LengthOption,
    ModelOption,
    NoteOption,
    OriginalOption,
    TrustOption,
)
from layerdiff.cli.output import ReportOption, finish, progress_bar
from layerdiff.report.files import needs_detail


def command(
    url: Annotated[
        str, typer.Argument(help="Such as http://127.0.0.1:8080. End it in /v1 or /execute to pick an API.")
    ],
    model: ModelOption,
    served_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask for, where the server has several.")
    ] = None,
    length: LengthOption = None,
    precision: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The server's working type. A finer one shows smaller faults.")
    ] = None,
    budget: BudgetOption = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The longest wait for one reply.")] = 120.0,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat the same seeds and nonces in each run.")] = None,
    original: OriginalOption = None,
    trust_remote_code: TrustOption = False,
    faults: FaultsOption = None,
    allow: AllowOption = None,
    baseline: BaselineOption = None,
    note: NoteOption = None,
    report: ReportOption = None,
) -> None:
    """Check a running server through its HTTP API: tokens, numbers, state, sampling and the haiku test.

    Speaks llama.cpp's API, the OpenAI-compatible one and /execute. --model is the file that the server loaded. An API
    key is read from LAYERDIFF_API_KEY.
    """
    from layerdiff.api.probe import probe

    with progress_bar() as progress:
        result = probe(
            url,
            model,
            served_model=served_model,
            length=length,
            precision=precision,
            budget=budget,
            timeout=timeout,
            seed=seed,
            original=original,
            trust_remote_code=trust_remote_code,
            faults=faults or (),
            allow=allow or (),
            baseline=baseline,
            note=note,
            detail=needs_detail(report),
            progress=progress,
        )
    finish(result, report)
