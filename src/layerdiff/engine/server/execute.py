"""`/execute`, `/cancel` and `/health`: the API of a llama-orch worker."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator, Field

from layerdiff.engine.server.jobs import Job, JobFailed, Jobs, event_stream
from layerdiff.engine.server.refusal import Body, read_body


def _short(stop: str) -> str:
    if not 1 <= len(stop.encode()) <= 100:
        raise ValueError(f"one has {len(stop.encode())} bytes")
    return stop


StopString = Annotated[str, AfterValidator(_short)]


class Filtered(Body):
    """The sampler's settings, which both APIs share."""

    temperature: float = Field(1.0, ge=0, le=2, description="a number from 0 to 2")
    top_p: float = Field(1.0, ge=0, le=1, description="a number from 0 to 1")
    top_k: int = Field(0, ge=0, description="an integer, at least 0")
    min_p: float = Field(0.0, ge=0, le=1, description="a number from 0 to 1")
    repetition_penalty: float = Field(1.0, ge=0, le=2, description="a number from 0 to 2")


class _Named(Body):
    job_id: str = Field(min_length=1, description="text that is not empty")


class _Execute(Filtered, _Named):
    prompt: str = Field(min_length=1, max_length=32768, description="text of 1 to 32,768 characters")
    max_tokens: int = Field(ge=1, le=2048, description="an integer from 1 to 2,048")
    seed: int = Field(42, ge=0, lt=1 << 64, description="an unsigned 64-bit integer")
    stop: list[StopString] = Field([], max_length=4, description="at most 4 strings, each of 1 to 100 bytes")


def execute_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter()

    @router.post("/execute")
    async def execute(request: Request) -> Response:
        body = await read_body(request, _Execute)
        job = await jobs.submit(request, body.job_id, "prompt", **body.model_dump(exclude={"job_id"}))
        return event_stream(_events(job, jobs.model_name))

    @router.post("/cancel")
    async def cancel(request: Request) -> Response:
        jobs.cancel((await read_body(request, _Named)).job_id)
        return Response(status_code=202)

    @router.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "healthy", "vram_bytes": jobs.engine.backend.device_bytes}

    return router


async def _events(job: Job, model: str) -> AsyncIterator[dict[str, Any]]:
    yield {"type": "started", "job_id": job.name, "model": model, "started_at": datetime.now(UTC).isoformat()}
    generation, count = job.generation, 0
    try:
        async for token in job.tokens():
            yield {"type": "token", "t": token.text, "i": count}
            count += 1
    except JobFailed as failure:
        yield {"type": "error", "code": failure.code, "message": failure.message}
        return
    yield {
        "type": "end",
        "tokens_out": count,
        "decode_time_ms": round(1000 * generation.decode_seconds),
        "stop_reason": generation.stop_reason,
        **({"stop_sequence_matched": generation.stop_string} if generation.stop_string else {}),
    }
