"""Serve the built-in engine over HTTP."""

import socket
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from layerdiff.api.generate import load_engine
from layerdiff.engine.generation import Engine
from layerdiff.errors import InputError
from layerdiff.models.model import ModelSource


def serve(
    model: ModelSource,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    queue: int = 32,
    on_ready: Callable[[str, Engine], object] | None = None,
    **loading: Any,
) -> None:
    """Serve until interrupted. Port 0 takes a free one. `loading` are the arguments of `load_engine`.

    `queue` is the most jobs that are running or waiting. `on_ready` gets the URL and the engine once requests may come.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("The server needs FastAPI and uvicorn. Run: pip install 'layerdiff[engine]'")
    if queue < 1:
        raise InputError(f"--queue is {queue}. Give 1 or more.")
    from layerdiff.engine.server.app import Server

    with _listen(host, port) as listener:
        engine = load_engine(model, **loading)
        server = Server(engine, queue)
        if on_ready:
            on_ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}", engine)
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # which the system would take for every interface
        raise InputError("--host is empty. Give an address, or leave it out for loopback.")
    if not 0 <= port <= 65535:
        raise InputError(f"--port is {port}. Give 1 to 65535, or 0 for a free one.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"Cannot listen on {host} port {port} ({error}). Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each token waits for the last one's receipt
    return listener
