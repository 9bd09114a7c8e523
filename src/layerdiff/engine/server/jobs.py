"""A bounded queue of generations, which one thread runs in turn while the event loop stays free."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from layerdiff.engine.generation import Engine, Generation, Prompt
from layerdiff.engine.sampler import InferenceFailed
from layerdiff.engine.server.refusal import Problem, Refusal
from layerdiff.engine.text_stream import Token
from layerdiff.errors import InputError


class JobFailed(Exception):
    def __init__(self, code: str, message: str) -> None:
        self.code, self.message = code, message


class Job:
    """Only `run` is for the engine's thread."""

    def __init__(self, name: str | None, generation: Generation) -> None:
        self.name, self.generation = name, generation
        self._loop = asyncio.get_running_loop()
        # No bound is needed, since the context bounds a job's tokens; so a slow reader never holds up the engine.
        self._events: asyncio.Queue[Token | JobFailed | None] = asyncio.Queue()
        self._cancelled = False

    def run(self) -> None:
        ending = None
        try:
            for token in self.generation:
                self._loop.call_soon_threadsafe(self._events.put_nowait, token)
        except Exception as error:  # one job's failure must not leave its client waiting
            if not isinstance(error, InferenceFailed):
                logging.getLogger(__name__).exception("A generation failed")
            ending = JobFailed("INFERENCE_FAILED", str(error) or type(error).__name__)
        self._loop.call_soon_threadsafe(self._events.put_nowait, ending)

    def cancel(self) -> None:
        self._cancelled = True
        self.generation.cancel()
        self._events.put_nowait(None)

    async def tokens(self) -> AsyncIterator[Token]:
        """Raises JobFailed unless the generation reaches its end."""
        while isinstance(event := await self._events.get(), Token) and not self._cancelled:
            yield event
            await asyncio.sleep(0)  # a backlog of tokens must not keep the loop from other clients, or from a hang-up
        if self._cancelled:
            raise JobFailed("CANCELLED", "The job was cancelled.")
        if isinstance(event, JobFailed):
            raise event


class Jobs:
    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine, self.model_name, self._capacity = engine, engine.model.name, capacity
        self._thread = ThreadPoolExecutor(1, "layerdiff-jobs")
        self._open: dict[Job, asyncio.Task[None]] = {}
        """The jobs whose clients are still connected."""
        self._closed = False

    async def submit(self, request: Request, name: str | None, field: str, prompt: Prompt, **settings: Any) -> Job:
        """Queue a generation, which lasts no longer than `request`. Its prompt came from `field`."""
        self._refuse_if_full()
        try:
            generation = await run_in_threadpool(self.engine.stream, prompt, **settings)
        except InputError as error:
            limit = f"1 to {self.engine.backend.settings.context:,} of the model's tokens"
            raise Refusal(400, Problem(field, limit, str(error))) from None
        self._refuse_if_full()
        job = Job(name, generation)
        self._open[job] = asyncio.create_task(self._attend(job, self._thread.submit(job.run), request))
        return job

    def cancel(self, name: str) -> None:
        for job in self._open:
            if job.name == name:
                job.cancel()

    async def close(self) -> None:
        self._closed = True
        for job in self._open:
            job.cancel()
        await run_in_threadpool(self._thread.shutdown, cancel_futures=True)

    def _refuse_if_full(self) -> None:
        if self._closed:
            raise Refusal(503, Problem("queue", "open", "The server is stopping. Try again when it has restarted."))
        if len(self._open) >= self._capacity:
            message = f"The server holds {self._capacity} jobs already. Try again when one has ended."
            raise Refusal(503, Problem("queue", f"at most {self._capacity} jobs", message))

    async def _attend(self, job: Job, work: Future[None], request: Request) -> None:
        try:
            # The body has been read, so the next message says that the reply is complete or the client has gone.
            await request.receive()
        finally:
            work.cancel()
            job.cancel()
            del self._open[job]


def event_stream(events: AsyncIterator[dict[str, Any] | str]) -> StreamingResponse:
    """Server-sent events. JSON escapes every line break, so that no text can start an event of its own."""
    lines = (f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" async for each in events)
    return StreamingResponse(lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
