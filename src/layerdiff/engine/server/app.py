"""The web application, with both APIs over one queue."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from layerdiff.engine.generation import Engine
from layerdiff.engine.server.execute import execute_routes
from layerdiff.engine.server.jobs import Jobs
from layerdiff.engine.server.openai import error_body, openai_routes
from layerdiff.engine.server.refusal import Refusal


def build_app(engine: Engine, queue: int) -> FastAPI:
    model = engine.model
    # Clients learn the model's name, and not where it lies.
    jobs = Jobs(engine, Path(model.name).resolve().name if Path(model.name).exists() else model.name, queue)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await jobs.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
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
