"""The server under test, beside its model, and the way from a text to the ids that the server runs."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from layerdiff import limits
from layerdiff.analysis.probe.reference import Reference, with_other_weights, with_quantised_kernels
from layerdiff.analysis.probe.spelling import Spelling
from layerdiff.inputs.comparison import bos_token
from layerdiff.models.chat_template import ChatTemplate, default_template
from layerdiff.models.model import Model
from layerdiff.models.vocabulary import read_vocabulary
from layerdiff.numerics.precision import Precision
from layerdiff.report.text import counted
from layerdiff.servers.server import Chat, Content, Reply, Request, Server

_CHARACTERS_PER_TOKEN = 64  # no text averages more


@dataclass(frozen=True)
class Encoding:
    """What a server does to a text, besides running the model's tokenizer on it."""

    head: tuple[int, ...] = ()
    tail: tuple[int, ...] = ()
    lead: str = ""
    splits_special: bool = False
    wraps: bool = False
    """It takes the text for a user's message, and applies the chat template."""


@dataclass(frozen=True)
class Prompt:
    content: Content
    ids: list[int]


def user_says(text: str) -> Chat:
    return Chat([{"role": "user", "content": text}])


@dataclass
class Subject:
    """The stages of a probe record here what they learn, so that one fault does not fail the later ones too."""

    server: Server
    model: Model
    tokenizer: Tokenizer
    tokenizer_source: Model
    """`model`, or that with the original's files where its own hold no tokenizer that can be run."""
    precision: Precision
    random: np.random.Generator
    encoding: Encoding = field(init=False)
    text_known: bool = True
    """Whether `encoding` gives the ids that the server makes of a text."""
    counts_trusted: bool = True
    """Whether its counts of a prompt's tokens are those of a tokenizer."""
    other_weights: bool = False
    """The server seems to run another quantisation of the model."""
    overrun: str = ""
    """The evidence, once a reply has had more tokens than were asked for."""

    def __post_init__(self) -> None:
        self.encoding = self.right_encoding

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.model)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.tokenizer, self.model.vocabulary)

    @cached_property
    def template(self) -> ChatTemplate | None:
        return default_template(read_vocabulary(self.model.files))

    @cached_property
    def bos(self) -> int | None:
        token = bos_token(self.tokenizer_source, self.tokenizer)
        return token if isinstance(token, int) else None

    @cached_property
    def endings(self) -> list[int]:
        vocabulary = read_vocabulary(self.model.files)
        return vocabulary.markers["eos"] if vocabulary else []

    @cached_property
    def right_encoding(self) -> Encoding:
        encoded = self.tokenizer.encode("a")
        first = encoded.special_tokens_mask.index(0)
        last = len(encoded.ids) - encoded.special_tokens_mask[::-1].index(0)
        return Encoding(tuple(encoded.ids[:first]), tuple(encoded.ids[last:]))

    @property
    def context(self) -> int:
        """The most tokens that a request may hold."""
        return min(filter(None, (self.server.context, self.model.longest_input, limits.TOKENS.most)))

    @property
    def distance(self) -> Precision:
        """What may lie between the server and the reference."""
        return with_other_weights(self.precision) if self.other_weights else self.precision

    @property
    def jitter(self) -> Precision:
        """What may lie between two of the server's answers."""
        return with_quantised_kernels(self.precision) if self.other_weights else self.precision

    def seed(self) -> int:
        return int(self.random.integers(1, 2**31 - 1))

    def ask(self, prompt: Prompt, tokens: int = 1, **options: Any) -> Reply:
        # Most APIs name their tokens only beside their log-probabilities.
        options.setdefault("top", self.server.gives_tops and not self.server.names_tokens)
        request = Request(prompt.content, tokens, **options)
        reply = self.server.complete(request)
        return reply if request.echo else self._cut(reply, tokens)

    def _cut(self, reply: Reply, most: int) -> Reply:
        """No longer than was asked for, since the reference runs every token of it."""
        reply = replace(reply, text=reply.text[: _CHARACTERS_PER_TOKEN * (most + 4)])
        if sum(each != "" for each in reply.tokens) <= most:
            return reply
        # The pieces of a stream may be smaller than tokens.
        if not (reply.tops or self.server.names_tokens or len(self.spelling.split(reply.text)) > most):
            return reply
        self.overrun = self.overrun or f"a request for {counted(most, 'token')}: {len(reply.tokens):,} came"
        kept = reply.tokens[:most]
        text = "".join(each if isinstance(each, str) else self.spelling.text([each]) for each in kept)
        return replace(reply, text=text, tokens=kept, tops=reply.tops[:most])

    def encode(self, text: str, encoding: Encoding | None = None) -> list[int]:
        encoding = encoding or self.encoding
        if encoding.wraps:
            assert self.template
            text = self.template.render(user_says(text).messages)
        self.tokenizer.encode_special_tokens = encoding.splits_special
        try:
            return [
                *encoding.head,
                *self.tokenizer.encode(encoding.lead + text, add_special_tokens=False).ids,
                *encoding.tail,
            ]
        finally:
            self.tokenizer.encode_special_tokens = False

    def spelt(self, text: str) -> Prompt:
        """A prompt that goes through the server's own tokenizer."""
        return Prompt(text if self.server.takes_text else user_says(text), self.encode(text))

    def prompt(self, text: str) -> Prompt:
        """A prompt that avoids the server's tokenizer, if the server allows."""
        if not self.server.takes_ids:
            return self.spelt(text)
        ids = self.encode(text, self.right_encoding)
        return Prompt(ids, ids)

    def beginning(self, prompt: Prompt, count: int) -> Prompt | None:
        """The first `count` ids of a prompt, if the server can be made to run just those."""
        ids = prompt.ids[:count]
        if self.server.takes_ids:
            return Prompt(ids, ids)
        text = self.tokenizer.decode(ids[len(self.encoding.head) :], skip_special_tokens=False)
        return Prompt(text, ids) if text and not self.encoding.wraps and self.encode(text) == ids else None

    def instruction(self, text: str) -> Prompt:
        """`text` as a user's message, where the model has a template and the server's ids for that are known."""
        if self.template and not self.encoding.wraps:
            text = self.template.render(user_says(text).messages)
            added = self.encoding.head if self.text_known else self.right_encoding.head
            text = text.removeprefix(self.spelling.text(added[-1:]))
        if self.server.takes_text and (ids := self.server.tokenize(text)):
            return Prompt(text, ids)  # SentencePiece and its copies differ in the space after a marker
        return self.spelt(text) if self.text_known else self.prompt(text)

    def wrapping(self) -> Encoding:
        """The right encoding for a server that applies the chat template. A template holds its own BOS."""
        return replace(self.encoding, head=(), tail=(), wraps=True)
