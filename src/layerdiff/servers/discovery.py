"""Finds out which API a server speaks."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from layerdiff.errors import InputError
from layerdiff.report.text import shortened
from layerdiff.servers.connection import Connection
from layerdiff.servers.execute import Execute
from layerdiff.servers.llama_cpp import LlamaCpp
from layerdiff.servers.openai import OpenAI
from layerdiff.servers.server import Server


@contextmanager
def connect(url: str, timeout: float, served_model: str | None = None) -> Iterator[Server]:
    """Speaks the API that tells most, unless `url` ends in an endpoint of another."""
    with closing(Connection(url, timeout)) as connection:
        asked = connection.endpoint
        listed = {} if asked == "/execute" else _listed_model(connection, served_model)
        server: Server | None = None
        if asked in ("", "/completion"):
            server = LlamaCpp.recognise(connection, listed)
        if server is None and (not asked or asked.startswith("/v1")):
            server = OpenAI.recognise(connection, listed)
        if server is None and asked in ("", "/execute"):
            server = Execute.recognise(connection)
        if server is None:
            tried = asked or "/completion, /v1/completions, /v1/chat/completions or /execute"
            raise InputError(f"{connection.root} answers, but has no working {tried}. Check the URL's port and path.")
        yield server


def _listed_model(connection: Connection, wanted: str | None) -> dict[str, Any]:
    """The entry in `/v1/models` of the model to ask for. Empty where the server lists none."""
    with connection.reading("/v1/models"):
        entries = {entry["id"]: entry for entry in (connection.find("/v1/models") or {}).get("data") or ()}
        names = connection.quoted(shortened(entries, 6))
    if wanted is not None:
        if entries and wanted not in entries:
            raise InputError(f"{connection.root} does not serve {wanted!r}. Give --served-model one of: {names}.")
        return dict(entries.get(wanted, {"id": wanted}))
    if len(entries) > 1:
        raise InputError(f"{connection.root} serves several models. Give --served-model one of: {names}.")
    return dict(next(iter(entries.values()), {}))
