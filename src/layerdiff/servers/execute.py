"""llama-orch's `/execute`: text in, a stream of token texts out."""

import uuid
from dataclasses import asdict
from typing import Self

from layerdiff.errors import InputError
from layerdiff.servers.connection import Connection, Refusal
from layerdiff.servers.server import Reply, Request, Server, text_of

_PATH = "/execute"


class Execute(Server):
    @classmethod
    def recognise(cls, connection: Connection) -> Self | None:
        server = cls(connection, _PATH)
        try:
            server.complete(Request("Hello"))
        except Refusal as refusal:
            if refusal.status in (404, 405, 501):
                return None
            raise
        return server

    def send(self, request: Request) -> Reply:
        body = {
            "job_id": f"layerdiff-{uuid.uuid4().hex}",
            "prompt": request.prompt,
            "max_tokens": request.tokens,
            "seed": request.seed,
            **asdict(request.filters),
            **({"stop": [request.stop]} if request.stop else {}),
        }
        events = self.connection.events(_PATH, body)
        with self.connection.reading(_PATH):
            last = events[-1] if events else {"type": None}
            if last["type"] == "error":
                raise InputError(self.connection.failed(_PATH, f"{last.get('code')}: {last.get('message')}"))
            if last["type"] != "end":
                raise ValueError("the stream has no end event")
            if events[0]["type"] == "started":
                self.model = text_of(events[0].get("model") or "")
            pieces = [text_of(event["t"]) for event in events if event["type"] == "token"]
        return Reply("".join(pieces), pieces)
