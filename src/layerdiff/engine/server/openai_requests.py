"""The requests of the OpenAI API. A setting that would change the reply and is not implemented is refused."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from layerdiff.engine.generation import Prompt
from layerdiff.engine.server.execute import Filtered, StopString
from layerdiff.engine.server.refusal import Body

_MOST_ALTERNATIVES = 100
_ALTERNATIVES = f"an integer from 0 to {_MOST_ALTERNATIVES}"
_NOT_IMPLEMENTED = "left out, since this server does not implement it"


class _StreamOptions(Body):
    include_usage: bool = False


class OpenAiBody(Filtered):
    seed: int | None = Field(None, description="an integer")
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = Field(
        [], description="a string or at most 16 strings, each of 1 to 100 bytes"
    )
    ignore_eos: bool = Field(False, description="true or false")
    stream: bool = Field(False, description="true or false")
    stream_options: _StreamOptions = Field(_StreamOptions(), description='{"include_usage": true or false}')
    n: Literal[1] = Field(1, description="1")
    presence_penalty: float = Field(0, ge=0, le=0, description="0; use repetition_penalty")
    frequency_penalty: float = Field(0, ge=0, le=0, description="0; use repetition_penalty")
    logit_bias: dict[str, Any] = Field({}, max_length=0, description=_NOT_IMPLEMENTED)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, values: Any) -> Any:
        return {key: each for key, each in values.items() if each is not None} if isinstance(values, dict) else values

    def sampling(self) -> dict[str, Any]:
        settings = self.model_dump(include={*Filtered.model_fields, "stop", "ignore_eos"})
        return settings | {"seed": None if self.seed is None else self.seed % (1 << 64)}


_Ids = list[Annotated[int, Field(ge=0, lt=1 << 31)]]
_OnePrompt = Annotated[str, Field(min_length=1)] | Annotated[_Ids, Field(min_length=1)]


class CompletionBody(OpenAiBody):
    prompt: _OnePrompt | Annotated[list[_OnePrompt], Field(min_length=1, max_length=1)] = Field(
        description="one text, or one list of token ids, that is not empty"
    )
    max_tokens: int = Field(16, ge=0, description="an integer, at least 0")
    logprobs: int | None = Field(None, ge=0, le=_MOST_ALTERNATIVES, description=_ALTERNATIVES)
    echo: bool = Field(False, description="true or false")
    best_of: Literal[1] = Field(1, description="1")
    suffix: Literal[""] = Field("", description=_NOT_IMPLEMENTED)

    def settings(self) -> dict[str, Any]:
        first = self.prompt[0] if isinstance(self.prompt, list) else None
        return self.sampling() | {
            "prompt": first if isinstance(first, str | list) else self.prompt,
            "max_tokens": self.max_tokens,
            "logprobs": self.logprobs,
            "score_prompt": self.echo and self.logprobs is not None,
        }


class _TextPart(Body):
    type: Literal["text"]
    text: str


class _Message(Body):
    role: str
    content: str | list[_TextPart]

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class _PlainText(Body):
    type: Literal["text"] = "text"


class ChatBody(OpenAiBody):
    messages: list[_Message] = Field(min_length=1, description="one or more messages, each with a role and text")
    max_tokens: int = Field(1 << 31, ge=1, description="an integer, at least 1")
    max_completion_tokens: int | None = Field(None, ge=1, description="an integer, at least 1")
    logprobs: bool = Field(False, description="true or false")
    top_logprobs: int = Field(0, ge=0, le=_MOST_ALTERNATIVES, description=_ALTERNATIVES)
    tools: list[Any] = Field([], max_length=0, description=_NOT_IMPLEMENTED)
    response_format: _PlainText = Field(_PlainText(), description=_NOT_IMPLEMENTED)

    def settings(self) -> dict[str, Any]:
        prompt: Prompt = [message.for_template() for message in self.messages]
        return self.sampling() | {
            "prompt": prompt,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
