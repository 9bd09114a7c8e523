"""`layerdiff check`"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from layerdiff.cli.options import (
    AllowOption,
    BaselineOption,
    BudgetOption,
    ClusterOption,
    FaultsOption,
    LengthOption,
    ModelOption,
    NoteOption,
    OriginalOption,
    PromptOption,
    TokensOption,
    TrustOption,
    with_engine_options,
)
from layerdiff.cli.output import ReportOption, finish, progress_bar
from layerdiff.cli.trace_options import NamesOption
from layerdiff.report.files import check_report_paths, needs_detail


class _Parser(TyperCommand):
    """Sets the user's command aside. The usual parser drops `--`, and could not tell a command from a trace."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            split = args.index("--")
            args, ctx.meta["command"] = args[:split], args[split + 1 :]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


PARSER = _Parser


@with_engine_options
def command(
    context: typer.Context,
    model: ModelOption,
    traces: Annotated[
        list[Path] | None,
        typer.Argument(metavar="TRACE", help="A trace, in any format that `show` reads, or one for each rank."),
    ] = None,
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help="Capture from transformers, llama.cpp, onnx or builtin.")
    ] = None,
    tokens: TokensOption = None,
    prompt: PromptOption = None,
    length: LengthOption = None,
    names: NamesOption = None,
    save_names: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Save how tensors were paired with nodes, for --names.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The engine's working type, if the trace misleads: f16, bf16…")
    ] = None,
    budget: BudgetOption = None,
    original: OriginalOption = None,
    cluster: ClusterOption = None,
    trust_remote_code: TrustOption = False,
    faults: FaultsOption = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the trace, and a command's output, in this folder.")
    ] = None,
    allow: AllowOption = None,
    baseline: BaselineOption = None,
    note: NoteOption = None,
    repro: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save each faulty operation's inputs, weights and outputs here.")
    ] = None,
    report: ReportOption = None,
    **engine_options: Any,
) -> None:
    """Find the faulty operations of an engine, and their causes.

    Checks a trace, a capture from --engine, or what COMMAND writes. COMMAND gets LAYERDIFF_TRACE (where to write) and
    LAYERDIFF_TOKENS (what to run).
    """
    from layerdiff.api.check import check

    check_report_paths(report, inputs=traces or ())
    with progress_bar() as progress:
        result = check(
            [*traces] if traces else None,
            model,
            engine=engine,
            command=context.meta.get("command"),
            tokens=tokens,
            prompt=prompt,
            length=length,
            names=names,
            save_names=save_names,
            precision=precision,
            budget=budget,
            original=original,
            trust_remote_code=trust_remote_code,
            cluster=cluster,
            faults=faults or (),
            keep=keep,
            allow=allow or (),
            baseline=baseline,
            note=note,
            repro=repro,
            detail=needs_detail(report),
            progress=progress,
            **engine_options,
        )
    finish(result, report)
