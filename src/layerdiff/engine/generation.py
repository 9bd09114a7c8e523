"""A loaded model that generates text, whatever its backend."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np

from layerdiff.engine.backend import Backend
from layerdiff.engine.decoding import Decoding
from layerdiff.engine.sampler import Choice, Sampler, scored
from layerdiff.engine.text_stream import TextStream, Token
from layerdiff.engine.token_faults import Encoder
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.inputs.given import encode_prompt, parse_tokens
from layerdiff.models.chat_template import Messages, default_template
from layerdiff.models.model import Model
from layerdiff.models.token_bytes import token_bytes
from layerdiff.models.tokenizer import find_tokenizer, load_tokenizer
from layerdiff.models.vocabulary import read_vocabulary

StopReason = Literal["MAX_TOKENS", "EOS", "STOP_SEQUENCE", "CANCELLED"]
Prompt = str | Sequence[int] | Messages
"""Text, ids, or a chat for the model's template."""

# A GGUF file has room for one EOS id, so it often leaves out the one that ends a turn.
_TURN_ENDS = {"<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<|end|>"}


class Engine:
    """It has one KV cache, so a generation that starts ends the one before."""

    def __init__(self, model: Model, backend: Backend, planted: str = "", encoder: Encoder | None = None) -> None:
        self.model, self.backend = model, backend
        self.planted = planted
        """The fault that it runs with, in words."""
        self._encoder = encoder
        self._tokenizer = find_tokenizer(model.files)
        self.spell = token_bytes(self._tokenizer) if self._tokenizer else lambda token: b"%d " % token
        """Gives a token's bytes. Without a tokenizer, those are its id and a space."""
        vocabulary = read_vocabulary(model.files)
        self._template = default_template(vocabulary)
        declared = model.files.metadata.get("tokenizer.ggml.eos_token_id", model.files.config.get("eos_token_id"))
        self.end_ids = set(vocabulary.markers["eos"] if vocabulary else np.ravel(declared).tolist())
        if vocabulary and model.files.is_gguf:
            self.end_ids |= {token for token in vocabulary.special if vocabulary.texts.get(token) in _TURN_ENDS}
        self.lock = threading.Lock()
        self.holder: object = None
        """What stands for the generation whose tokens are in the cache."""

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids of a prompt that fits the model and the context."""
        items: Any = prompt
        if isinstance(prompt, str):
            ids = self._encode_text(prompt, framed=True)
        elif len(prompt) and isinstance(prompt[0], Mapping):
            if self._template is None:
                raise InputError(f"{self.model.name} has no chat template. Give a plain prompt.")
            ids = self._encode_text(self._template.render(items), framed=False)
        else:
            ids = parse_tokens(items).tokens.tolist()
        if len(ids) > (context := self.backend.settings.context):
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and the context holds {context:,}. "
                "Shorten it, or raise --context if the model allows."
            )
        self.model.check_input(Run.from_calls([ids]))
        return ids

    def _encode_text(self, text: str, framed: bool) -> list[int]:
        if self._encoder:
            return self._encoder(text, framed)
        tokenizer = self._tokenizer or load_tokenizer(self.model.files)  # raises, with the reason why there is none
        return encode_prompt(tokenizer, text, framed)

    def stream(self, prompt: Prompt, **settings: Any) -> "Generation":
        """A generation that runs as it is iterated. `settings` are the fields of `Decoding`."""
        return Generation(self, self.backend, self.encode(prompt), Decoding(**settings))


class Generation:
    """Yields each token once its text is final. EOS is not one of them."""

    def __init__(self, engine: Engine, backend: Backend, prompt: list[int], decoding: Decoding) -> None:
        self._engine, self._backend, self.prompt, self.decoding = engine, backend, prompt, decoding
        self.tokens: list[Token] = []
        self.prompt_choices = [Choice(prompt[0])]
        """With `score_prompt`, all of the prompt."""
        self.stop_reason: StopReason | None = None
        self.stop_string: str | None = None
        self.prefill_seconds = self.decode_seconds = 0.0
        """Up to the first token, and after it."""
        self._cancelled = False

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def __str__(self) -> str:
        return self.text

    def cancel(self) -> None:
        """End it after the forward call that is running. Any thread may call this."""
        self._cancelled = True

    def __iter__(self) -> Iterator[Token]:
        if self.prefill_seconds:
            raise InputError("This generation has run already. Read its `tokens`, or start another.")
        for token in self._run():
            self.tokens.append(token)
            yield token

    def _run(self) -> Iterator[Token]:
        engine, decoding = self._engine, self.decoding
        text, calls, count = TextStream(decoding.stop_strings), self._calls(), 0
        holder = engine.holder = object()
        reason: StopReason = "MAX_TOKENS"
        while not self._cancelled:
            began = time.perf_counter()
            with engine.lock:
                if engine.holder is not holder:
                    raise InputError("Another generation has taken this engine's cache. Run one at a time.")
                choice = next(calls, False)
            if count:
                self.decode_seconds += time.perf_counter() - began
            else:
                self.prefill_seconds += time.perf_counter() - began
            if choice is False:
                break
            if isinstance(choice, Choice):
                if choice.id in engine.end_ids and not decoding.ignore_eos:
                    reason = "EOS"
                    break
                count += 1
                yield from text.add(choice, engine.spell(choice.id))
                if text.matched:
                    reason = "STOP_SEQUENCE"
                    break
        else:
            reason = "CANCELLED"
        yield from text.finish()
        self.stop_reason, self.stop_string = reason, text.matched

    def _calls(self) -> Iterator[Choice | None]:
        """One item for each forward call: None for a chunk of the prompt that is not the last."""
        backend, prompt, decoding = self._backend, self.prompt, self.decoding
        rows, scoring = backend.settings.rows, decoding.score_prompt
        last = len(prompt) - 1 if scoring else (len(prompt) - 1) // rows * rows
        for start in range(0, last, rows):
            chunk = prompt[start : min(start + rows, last)]
            for position, logits in enumerate(backend.forward(start, chunk, len(chunk) * scoring), start + 1):
                self.prompt_choices.append(scored(prompt[position], logits, decoding.logprobs or 0))
            yield None
        sampler = Sampler(decoding.filters, decoding.seed, prompt, decoding.logprobs)
        most = min(decoding.max_tokens, backend.settings.context)
        yield from islice(backend.decode(last, prompt[last:], sampler), most)
