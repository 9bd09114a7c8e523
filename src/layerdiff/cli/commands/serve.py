"""`layerdiff serve`"""

from typing import Any

import click

from layerdiff.cli.options import BUILTIN_ENGINE, MODEL, setting
from layerdiff.cli.output import announce_fault
from layerdiff.report.text import printable


@click.command()
@MODEL
@setting("--host", "127.0.0.1", "ADDRESS", "Where to listen. The server has no authentication.")
@setting("--port", 8080, "N", "0 takes a free one.")
@setting("--queue", 32, "N", "The most jobs that are running or waiting.")
@BUILTIN_ENGINE
def command(model: str, **options: Any) -> None:
    """Serve the built-in engine: /execute and the OpenAI API."""
    from layerdiff.api.serve import serve
    from layerdiff.engine.generation import Engine

    def announce(url: str, engine: Engine) -> None:
        announce_fault(engine.planted)
        print(printable(f"Serving {model} at {url}"), flush=True)

    serve(model, on_ready=announce, **options)
