"""The server, with both APIs over one queue."""

import socket
from dataclasses import asdict, replace
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from layerdiff.engine.generation import Engine
from layerdiff.engine.server.execute import execute_routes
from layerdiff.engine.server.jobs import Jobs
from layerdiff.engine.server.openai import error_body, openai_routes
from layerdiff.engine.server.refusal import Refusal


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, queue: int) -> None:
        name = engine.model.name
        # Clients learn the model's name, and not where it lies.
        engine.model = replace(engine.model, name=Path(name).absolute().name if Path(name).exists() else name)
        self._jobs = Jobs(engine, queue)
        super().__init__(uvicorn.Config(_build_app(self._jobs), log_level="warning", timeout_graceful_shutdown=5))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Ends the jobs first, so that their clients are told and nothing is left to wait for."""
        await self._jobs.close()
        await super().shutdown(sockets)


def _build_app(jobs: Jobs) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(execute_routes(jobs))
    app.include_router(openai_routes(jobs))

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        status, problems = refusal.status, refusal.problems
        if request.url.path.startswith("/v1/"):
            body = error_body(status, " ".join(each.message for each in problems), problems[0].field)
        else:
            body = {"errors": list(map(asdict, problems))}
        return JSONResponse(body, status, {"Retry-After": "1"} if status == 503 else None)

    return app
