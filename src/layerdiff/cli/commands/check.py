"""`layerdiff check`"""

from pathlib import Path
from typing import Any

import click

from layerdiff.cli.options import CLUSTER, ENGINE_OPTIONS, INPUT, JUDGING, LENGTH, MODEL, NAMES
from layerdiff.cli.output import REPORT, finish, progress_bar
from layerdiff.report.files import check_report_paths, needs_detail


class _WithCommand(click.Command):
    """Sets the user's command aside. The usual parser drops `--`, and could not tell a command from a trace."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            split = args.index("--")
            args, ctx.params["command"] = args[:split], args[split + 1 :]
        return super().parse_args(ctx, args)


@click.command(cls=_WithCommand)
@click.argument("traces", nargs=-1, metavar="[TRACE]... [-- COMMAND...]")
@MODEL
@click.option("--engine", metavar="NAME", help="Capture from transformers, llama.cpp, onnx or builtin.")
@INPUT
@LENGTH
@NAMES
@click.option("--save-names", metavar="FILE.toml", help="Save how tensors were paired with nodes, for --names.")
@JUDGING
@CLUSTER
@click.option("--keep", metavar="DIR", help="Keep the trace, and a command's output, in this folder.")
@click.option("--repro", metavar="DIR", help="Save each faulty operation's inputs, weights and outputs here.")
@REPORT
@ENGINE_OPTIONS
def command(traces: tuple[str, ...], report: list[Path], **options: Any) -> None:
    """Find the faulty operations of an engine, and their causes.

    Checks a TRACE in any format (or one for each rank), a capture from --engine, or what COMMAND writes. COMMAND gets
    LAYERDIFF_TRACE (where to write) and LAYERDIFF_TOKENS (what to run).
    """
    from layerdiff.api.check import check

    check_report_paths(report, inputs=traces)
    with progress_bar() as progress:
        result = check([*traces] if traces else None, detail=needs_detail(report), progress=progress, **options)
    finish(result, report)
