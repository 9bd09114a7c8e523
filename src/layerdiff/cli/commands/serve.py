"""`layerdiff serve`"""

from typing import Annotated, Any

import typer

from layerdiff.cli.builtin_options import ContextOption, DeviceOption, FaultOption, ThreadsOption, announce_fault
from layerdiff.cli.options import FaultsOption, ModelOption
from layerdiff.report.text import printable


def command(
    model: ModelOption,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. The server has no authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")] = 8080,
    queue: Annotated[int, typer.Option(metavar="N", help="The most jobs that are running or waiting.")] = 32,
    context: ContextOption = None,
    threads: ThreadsOption = None,
    device: DeviceOption = None,
    fault: FaultOption = None,
    faults: FaultsOption = None,
) -> None:
    """Serve the built-in engine: /execute and the OpenAI API."""
    from layerdiff.api.serve import serve
    from layerdiff.engine.generation import Engine

    def announce(url: str, engine: Engine) -> None:
        announce_fault(engine.planted)
        print(printable(f"Serving {model} at {url}"), flush=True)

    loading: dict[str, Any] = {"context": context, "threads": threads, "device": device, "fault": fault}
    serve(model, host=host, port=port, queue=queue, on_ready=announce, faults=faults or (), **loading)
