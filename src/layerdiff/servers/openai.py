"""The OpenAI-compatible API, of which each server takes another part."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

from layerdiff.models.token_bytes import token_name
from layerdiff.servers.connection import Connection, Refusal
from layerdiff.servers.server import (
    EXTENSIONS,
    Chat,
    Content,
    Reply,
    Request,
    Server,
    Token,
    Top,
    log_probability,
    text_of,
    token_id,
    whole_number,
)
from layerdiff.servers.sizes import listed_sizes

_TEXT = "Hello"
_CHAT = Chat([{"role": "user", "content": _TEXT}])
_TOP_COUNTS = (20, 5)  # OpenAI's limits, for chats and for completions
# Each is sent if the server accepts it. Settings are sent even when off, or a model's own defaults would apply.
_OPTIONAL: tuple[tuple[str, Any], ...] = (
    ("top_k", 0),
    ("top_k", -1),
    ("min_p", 0.0),
    ("repetition_penalty", 1.0),
    ("repeat_penalty", 1.0),
    ("return_tokens_as_token_ids", True),
    ("seed", 0),
)
_WORKING_TYPES = ("float32", "float16", "bfloat16")
_WITH_EXTENSIONS = ("llamacpp", "vllm", "sglang", "layerdiff")  # by `owned_by`


@dataclass
class OpenAI(Server):
    top_count: int = 0
    optional: dict[str, Any] = field(default_factory=dict)
    tokenizes: bool = True

    @classmethod
    def recognise(cls, connection: Connection, listed: dict[str, Any]) -> Self | None:
        """Finds out by small requests what the server takes. `listed` is the model's entry in `/v1/models`."""
        with connection.reading("/v1/models"):
            server = cls(connection, "the OpenAI-compatible API", text_of(listed.get("id", "")))
            server.engine = text_of(listed.get("owned_by") or "")
            server.working_type = next((each for each in _WORKING_TYPES if each == listed.get("working_type")), "")
            server.context = whole_number(listed.get("max_model_len") or 0)
            server.sizes = listed_sizes(listed)
        server.promises_settings = server.engine in _WITH_EXTENSIONS
        refusals: list[Refusal] = []
        server.takes_text, server.takes_chat = (bool(server._tried(Request(each), refusals)) for each in (_TEXT, _CHAT))
        if not (server.takes_text or server.takes_chat):
            if not listed and all(each.status != 400 for each in refusals):
                return None
            raise refusals[0]
        server._learn_fields(_TEXT if server.takes_text else _CHAT)
        if server.takes_text:
            ids = [3, 4, 5]
            by_ids = server._tried(Request(ids), tolerant=True)
            server.takes_ids = bool(by_ids and by_ids.prompt_length == len(ids))
        server._learn_tops()
        if server.takes_ids and server.gives_tops:
            echoed = server._tried(Request(ids, top=True, echo=True), tolerant=True)
            server.echoes = bool(echoed and echoed.prompt_tops and all(echoed.prompt_tops))
        return server

    def _learn_tops(self) -> None:
        """For the endpoint in use: completions, unless the server takes only chats."""
        for self.top_count in _TOP_COUNTS:
            if reply := self._tried(Request(_TEXT if self.takes_text else _CHAT, 2, top=True), tolerant=True):
                self.gives_tops = any(len(top) > 1 for top in reply.tops)
                return
        self.gives_tops = False

    def use_chats_only(self) -> None:
        super().use_chats_only()
        self._learn_tops()

    def send(self, request: Request) -> Reply:
        chat = isinstance(request.prompt, Chat)
        path = "/v1/chat/completions" if chat else "/v1/completions"
        # Without log-probabilities, only a stream shows where one token ends and the next begins.
        stream = not request.top and request.tokens > 1
        events = self.connection.events(path, self._body(request) | ({"stream": True} if stream else {}))
        with self.connection.reading(path):
            if failure := next((event["error"] for event in events if event.get("error")), None):
                # A stream has sent its status before it fails.
                raise Refusal(self.connection.failed(path, str(failure)), 500)
            choices = [event["choices"][0] for event in events if event["choices"]]
            if not choices or (len(events) > 1 and not any(each.get("finish_reason") for each in choices)):
                raise ValueError("it ends before the text is finished")
            pieces = [text_of(_text_in(choice, chat)) for choice in choices]
            counted = (events[-1].get("usage") or {}).get("prompt_tokens")
            reply = Reply(
                "".join(pieces), [each for each in pieces if each], prompt_length=whole_number(counted or 0) or None
            )
            if not (request.top and choices[0].get("logprobs")):
                return reply
            tokens, tops = _read_log_probabilities(choices[0]["logprobs"])
        if request.echo and isinstance(request.prompt, list):
            count = len(request.prompt)
            whole = len(tokens) > count
            return replace(reply, tokens=tokens[count:], tops=tops[count:], prompt_tops=tops[1:count] if whole else ())
        return replace(reply, tokens=tokens, tops=tops)

    def tokenize(self, prompt: str | Chat) -> list[int] | None:
        """By the endpoint that vLLM and SGLang add. llama.cpp's has the same path and reads other fields."""
        asked = {"messages": prompt.messages} if isinstance(prompt, Chat) else {"prompt": prompt}
        answer = self.connection.find("/tokenize", {"model": self.model, **asked}) if self.tokenizes else None
        if not (answer and answer.get("tokens")):
            self.tokenizes &= isinstance(prompt, Chat)
            return None
        with self.connection.reading("/tokenize"):
            return [token_id(each) for each in answer["tokens"]]

    def _body(self, request: Request) -> dict[str, Any]:
        filters = request.filters
        body: dict[str, Any] = {"model": self.model, "max_tokens": request.tokens}
        body |= {"temperature": filters.temperature, "top_p": filters.top_p}
        asked = {"top_k": filters.top_k, "min_p": filters.min_p, "seed": request.seed}
        asked |= dict.fromkeys(("repetition_penalty", "repeat_penalty"), filters.repetition_penalty)
        body |= {name: asked.get(name) or default for name, default in self.optional.items()}
        if request.stop:
            body["stop"] = [request.stop]
        if isinstance(request.prompt, Chat):
            tops = {"logprobs": True, "top_logprobs": self.top_count}
            return body | {"messages": request.prompt.messages} | (tops if request.top else {})
        body |= {"logprobs": self.top_count} if request.top else {}
        return body | {"prompt": request.prompt} | ({"echo": True} if request.echo else {})

    def _learn_fields(self, prompt: Content) -> None:
        self.optional = dict(reversed(_OPTIONAL))
        if not self._tried(Request(prompt)):
            accepted: dict[str, Any] = {}
            for name, value in _OPTIONAL:
                self.optional = {name: value}
                if name not in accepted and self._tried(Request(prompt)):
                    accepted[name] = value
            self.optional = accepted
        self.settings = EXTENSIONS & {name.replace("repeat", "repetition") for name in self.optional}
        self.takes_seed = "seed" in self.optional

    def _tried(self, request: Request, refusals: list[Refusal] | None = None, tolerant: bool = False) -> Reply | None:
        """None if the server does not take it. `tolerant` is for what some servers meet with an internal error."""
        try:
            return self.complete(request)
        except Refusal as refusal:
            if not (refusal.unsupported or (tolerant and refusal.status == 500)):
                raise
            if refusals is not None:
                refusals.append(refusal)
            return None


def _text_in(choice: dict[str, Any], chat: bool) -> Any:
    if not chat:
        return choice["text"] or ""
    message = choice["delta"] if "delta" in choice else choice["message"]
    return message.get("content") or ""


def _read_log_probabilities(content: dict[str, Any]) -> tuple[list[Token], list[Top]]:
    """Chats list entries, and completions hold parallel lists. Some servers use the first form for both."""
    if entries := content.get("content"):
        tops = [
            [(_token(each), log_probability(each["logprob"])) for each in entry.get("top_logprobs") or ()]
            for entry in entries
        ]
        return [_token(entry) for entry in entries], tops
    tokens = [_token({"token": each}) for each in content.get("tokens") or ()]
    tables = content.get("top_logprobs") or [None] * len(tokens)
    return tokens, [
        [(_token({"token": name}), log_probability(value)) for name, value in (table or {}).items()]
        for _, table in zip(tokens, tables, strict=True)
    ]


def _token(entry: dict[str, Any]) -> Token:
    if "id" in entry:
        return token_id(entry["id"])
    if numbered := re.fullmatch(r"token_id:([0-9]{1,9})", entry["token"]):
        return int(numbered[1])
    # The text of a part of a character is anything from an escape to nothing.
    return token_name(bytes(list(entry["bytes"]))) if entry.get("bytes") else text_of(entry["token"])
