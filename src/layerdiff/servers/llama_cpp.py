"""llama.cpp's own server API."""

from typing import Any, Self

from layerdiff.servers.connection import Connection
from layerdiff.servers.server import Chat, Reply, Request, Server, Top, log_probability, text_of, token_id, whole_number
from layerdiff.servers.sizes import listed_sizes

# A token that ends inside a character gets no log-probabilities. The grammar avoids those, and EOS, and changes none.
_TOPS = {"n_probs": 40, "post_sampling_probs": False, "grammar": r"root ::= [ -~\n] root"}
# Its command line can switch any of these on for requests that do not mention them.
_OTHER_SAMPLERS_OFF = {
    "typical_p": 1.0,
    "top_n_sigma": -1.0,
    "dynatemp_range": 0.0,
    "xtc_probability": 0.0,
    "dry_multiplier": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "mirostat": 0,
    "repeat_last_n": 64,
}


class LlamaCpp(Server):
    @classmethod
    def recognise(cls, connection: Connection, listed: dict[str, Any]) -> Self | None:
        """`listed` is the model's entry in `/v1/models`."""
        properties = connection.find("/props") or {}
        if "default_generation_settings" not in properties or properties.get("role") == "router":
            return None
        with connection.reading("/props"):
            return cls(
                connection,
                "llama.cpp's API",
                text_of(listed.get("id", "")),
                takes_ids=True,
                takes_chat=True,
                names_tokens=True,
                gives_tops=True,
                engine="llamacpp",
                context=whole_number(properties["default_generation_settings"].get("n_ctx", 0)),
                sizes=listed_sizes(listed),
            )

    def send(self, request: Request) -> Reply:
        filters = request.filters
        body = {
            "prompt": self._rendered(request.prompt) if isinstance(request.prompt, Chat) else request.prompt,
            "n_predict": request.tokens,
            "temperature": filters.temperature,
            "top_k": filters.top_k,
            "top_p": filters.top_p,
            "min_p": filters.min_p,
            "repeat_penalty": filters.repetition_penalty,
            "seed": request.seed,
            "stop": [request.stop] if request.stop else [],
            **(_TOPS if request.top else {}),
            "return_tokens": True,
            **({"cache_prompt": False} if request.fresh else {}),
            **_OTHER_SAMPLERS_OFF,
        }
        answer = self.connection.ask("/completion", body)
        with self.connection.reading("/completion"):
            tokens = [token_id(each) for each in answer["tokens"]]
            tops: list[Top] = [
                [(token_id(each["id"]), log_probability(each["logprob"])) for each in entry["top_logprobs"]]
                for entry in answer.get("completion_probabilities", ())
            ]
            tops = tops if len(tops) == len(tokens) else []
            return Reply(text_of(answer["content"]), tokens, tops, (), whole_number(answer["tokens_evaluated"]))

    def tokenize(self, prompt: str | Chat) -> list[int] | None:
        text = self._rendered(prompt) if isinstance(prompt, Chat) else prompt
        answer = self.connection.ask("/tokenize", {"content": text, "add_special": True})
        with self.connection.reading("/tokenize"):
            return [token_id(each) for each in answer["tokens"]]

    def _rendered(self, chat: Chat) -> str:
        answer = self.connection.ask("/apply-template", {"messages": chat.messages})
        with self.connection.reading("/apply-template"):
            return text_of(answer["prompt"])
