"""What every API is asked, and what it answers, in one form."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from layerdiff.numerics.sampling import Filters
from layerdiff.servers.connection import Connection, Refusal

EXTENSIONS = frozenset({"top_k", "min_p", "repetition_penalty"})
"""The settings that OpenAI's own API lacks."""
GREEDY = Filters(temperature=0.0)
CLAMPED = -80.0
"""The log-probability near which those of float32 end, and servers write a constant."""
_NOT_TEXT = re.compile("Failed to parse input at pos|output that does not match the expected")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, str]]


Content = str | list[int] | Chat
Token = int | str
"""An id or, where the server gives none, the token's text."""
Top = list[tuple[Token, float]]
"""The likeliest tokens at one position, with their log-probabilities."""


@dataclass(frozen=True)
class Request:
    prompt: Content
    tokens: int = 1
    """The most to generate."""
    filters: Filters = GREEDY
    seed: int = 0
    stop: str | None = None
    top: bool = False
    """Ask for the likeliest tokens at each position. A server that `names_tokens` may then choose among fewer."""
    echo: bool = False
    """And at each position of the prompt."""
    fresh: bool = False
    """Reuse no cached prompt, where the API can say so."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: Sequence[Token] = ()
    """What was generated, as finely as the server divides it."""
    tops: Sequence[Top] = ()
    """For each of `tokens`; empty where the server left one out."""
    prompt_tops: Sequence[Top] = ()
    """For what follows each token of the prompt but the last."""
    prompt_length: int | None = None
    """In tokens."""


@dataclass
class Server(ABC):
    """The fields say what this server is known to take, or says of itself."""

    connection: Connection
    api: str
    model: str = ""
    takes_ids: bool = False
    takes_text: bool = True
    takes_chat: bool = False
    takes_seed: bool = True
    names_tokens: bool = False
    """Whether every reply holds ids."""
    gives_tops: bool = False
    echoes: bool = False
    settings: frozenset[str] = EXTENSIONS
    """The extensions that it accepts."""
    promises_settings: bool = True
    """Whether its API says that they work. If not, it may ignore them, and keep defaults of its own."""
    engine: str = ""
    working_type: str = ""
    context: int | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    """Of its model: any of `vocabulary`, `width`, `parameters` and `bytes`."""

    @abstractmethod
    def send(self, request: Request) -> Reply: ...

    def complete(self, request: Request) -> Reply:
        """llama.cpp fails a request whose text is not UTF-8, as a model's may be. Then a shorter one has to do."""
        try:
            return self.send(request)
        except Refusal as refusal:
            if refusal.status != 500 or not _NOT_TEXT.search(str(refusal)):
                raise
        return self.complete(replace(request, tokens=request.tokens // 2)) if request.tokens > 1 else Reply("")

    def tokenize(self, prompt: str | Chat) -> list[int] | None:
        """The ids that it would run, if it tells."""
        return None

    def use_chats_only(self) -> None:
        """For a server that turns out to wrap plain text in its chat template too."""
        self.takes_text = self.takes_ids = self.echoes = False


def whole_number(value: Any, end: int = 1 << 62) -> int:
    if type(value) is not int or not 0 <= value < end:
        raise ValueError(f"{value!r} is no id or count")
    return value


def token_id(value: Any) -> int:
    """Tokenizers hold ids in 32 bits."""
    return whole_number(value, 1 << 31)


def text_of(value: Any) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return str(value.encode(errors="surrogatepass").decode(errors="replace"))


def log_probability(value: Any) -> float:
    """JSON writers turn NaN into null."""
    return float("nan" if value is None else value)
