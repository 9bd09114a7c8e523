"""`/v1/completions`, `/v1/chat/completions` and `/v1/models`."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from layerdiff.engine.sampler import Choice
from layerdiff.engine.server.jobs import Job, JobFailed, Jobs, event_stream
from layerdiff.engine.server.openai_requests import ChatBody, CompletionBody, OpenAiBody
from layerdiff.engine.server.refusal import read_body
from layerdiff.engine.text_stream import TextStream, Token
from layerdiff.models.token_bytes import token_name
from layerdiff.servers.sizes import META_KEYS, sizes_of

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity


def error_body(status: int, message: str, field: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": None}}


def openai_routes(jobs: Jobs) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    @router.get("/models")
    async def models() -> Json:
        model = {"id": jobs.model_name, "object": "model", "created": started, "owned_by": "layerdiff"}
        backend = jobs.engine.backend
        extras = {"max_model_len": backend.settings.context, "working_type": backend.precision.working.name}
        meta = {META_KEYS[name]: size for name, size in sizes_of(jobs.engine.model).items()}
        return {"object": "list", "data": [model | extras | {"meta": meta}]}

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        job = await jobs.submit(request, None, "prompt", **body.settings())
        return await _Completion(jobs, job, body.echo).respond(body)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        return await _Chat(jobs, await jobs.submit(request, None, "messages", **body.settings())).respond(body)

    return router


class _Reply(ABC):
    """A whole reply and a streamed chunk hold the same things, for all of the tokens or for some."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, jobs: Jobs, job: Job) -> None:
        self.job, self.spell = job, jobs.engine.spell
        self.with_logprobs = job.generation.decoding.logprobs is not None
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": jobs.model_name}

    @abstractmethod
    def content(self, tokens: Sequence[Token], streamed: bool) -> Json:
        """The text and the log-probabilities of the next tokens."""

    async def respond(self, body: OpenAiBody) -> Response:
        if body.stream:
            return event_stream(self._chunks(body.stream_options.include_usage))
        try:
            tokens = [token async for token in self.job.tokens()]
        except JobFailed as failure:
            return JSONResponse(error_body(500, failure.message), 500)
        return JSONResponse(self._message(tokens, streamed=False, last=True) | self._usage())

    async def _chunks(self, with_usage: bool) -> AsyncIterator[Json | str]:
        try:
            async for token in self.job.tokens():
                yield self._message([token], streamed=True, last=False)
        except JobFailed as failure:
            yield error_body(500, failure.message)
            return
        yield self._message([], streamed=True, last=True)
        if with_usage:
            yield self._head | {"object": self.chunk_object, "choices": []} | self._usage()
        yield "[DONE]"

    def _message(self, tokens: Sequence[Token], streamed: bool, last: bool) -> Json:
        reason = "length" if self.job.generation.stop_reason == "MAX_TOKENS" else "stop"
        choice = {"index": 0, "logprobs": None, "finish_reason": reason if last else None}
        kind = self.chunk_object if streamed else self.whole_object
        return self._head | {"object": kind, "choices": [choice | self.content(tokens, streamed)]}

    def _usage(self) -> Json:
        prompt, made = len(self.job.generation.prompt), len(self.job.generation.tokens)
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}}

    def label(self, token: int) -> str:
        return token_name(self.spell(token))


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _IMPOSSIBLE else _IMPOSSIBLE


class _Completion(_Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, jobs: Jobs, job: Job, echo: bool) -> None:
        super().__init__(jobs, job)
        self._echo, self._offset = echo, 0

    def content(self, tokens: Sequence[Token], streamed: bool) -> Json:
        tokens, offsets = [*self._echoed(), *tokens], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token.text)
        content: Json = {"text": "".join(token.text for token in tokens)}
        if self.with_logprobs:
            content["logprobs"] = {
                "tokens": [self.label(token.id) for token in tokens],
                "token_logprobs": [_finite(token.logprob) for token in tokens],
                "top_logprobs": [None if token.logprob is None else self._likeliest(token) for token in tokens],
                "text_offset": offsets,
            }
        return content

    def _likeliest(self, token: Token) -> Json:
        found: Json = {}
        for other, logprob in (*token.likeliest, (token.id, token.logprob)):
            found.setdefault(self.label(other), _finite(logprob))
        return found

    def _echoed(self) -> list[Token]:
        """The prompt, the first time only."""
        if not self._echo:
            return []
        self._echo, generation, text = False, self.job.generation, TextStream()
        choices = generation.prompt_choices if self.with_logprobs else map(Choice, generation.prompt)
        return [token for choice in choices for token in text.add(choice, self.spell(choice.id))] + text.finish()


class _Chat(_Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _has_begun = False

    def content(self, tokens: Sequence[Token], streamed: bool) -> Json:
        role, text = {} if self._has_begun else {"role": "assistant"}, "".join(each.text for each in tokens)
        content: Json = {"delta" if streamed else "message": role | {"content": text}}
        self._has_begun = True
        if self.with_logprobs:
            content["logprobs"] = {
                "content": [
                    self._entry(token.id, token.logprob)
                    | {"top_logprobs": [self._entry(*each) for each in token.likeliest]}
                    for token in tokens
                ]
            }
        return content

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self.label(token), "logprob": _finite(logprob), "bytes": list(self.spell(token))}
