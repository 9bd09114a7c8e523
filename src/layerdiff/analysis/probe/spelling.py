"""Finds the ids behind what a server writes: names of tokens, pieces of a stream, or plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from tokenizers import Tokenizer

from layerdiff.models.token_bytes import token_bytes, token_name
from layerdiff.servers.server import Reply, Token, Top

BROKEN = "\ufffd"
_RAW_SPACES = ("Ġ", "▁")  # of byte-level and of SentencePiece vocabularies


@dataclass(frozen=True)
class Reading:
    ids: list[int]
    """Of the reply, up to the first token that cannot be told."""
    exact: bool
    """The server named them. Otherwise they only spell its text."""
    guessed: bool = False
    """Not even the borders between them are the server's."""


class Spelling:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.tokenizer, self.vocabulary = tokenizer, vocabulary
        self.undecoded = False
        """The server writes tokens as the vocabulary spells them."""
        self._added = set(tokenizer.get_added_tokens_decoder())
        self._bytes = token_bytes(tokenizer)

    def text(self, ids: Sequence[int]) -> str:
        """As it reads in the middle of a text."""
        return b"".join(map(self._bytes, ids)).decode(errors="replace")

    @cached_property
    def raw_space(self) -> str | None:
        """How the vocabulary writes a space, if it has a sign for it."""
        written = "".join(self.tokenizer.encode("a a", add_special_tokens=False).tokens)
        return next((each for each in _RAW_SPACES if each in written), None)

    def decoded(self, text: str) -> str:
        """What the server meant by `text`."""
        return str(self.tokenizer.decoder.decode(["a", text])[1:]) if self.undecoded else text

    def hidden(self, token: int) -> bool:
        """Whether a reply's text may not show it: a marker, padding, or a part of a character."""
        text = self.text([token])
        return token in self._added or not text or BROKEN in text

    def identify(self, token: Token) -> int | None:
        if isinstance(token, int):
            return token if token < self.vocabulary else None
        if self.undecoded and (named := self.tokenizer.token_to_id(token)) is not None:
            return int(named)
        return self._by_text.get(token)

    def read_tops(self, tops: Sequence[Top]) -> list[dict[int, float]]:
        """By id, the likeliest first, without the tokens whose names are not theirs alone."""
        names = [name for top in tops for name, _ in top if isinstance(name, str)]
        spaced = any(name.startswith(" ") for name in names)
        raw = not spaced and any(name.startswith(_RAW_SPACES) for name in names)

        def identify(name: Token) -> int | None:
            if isinstance(name, int) or spaced:
                return self.identify(name)
            if raw:
                return self.tokenizer.token_to_id(name)
            # SentencePiece's decoder drops the space that starts a text, and so that of each name.
            found = {self.identify(name), self.identify(f" {name}") if self.raw_space == "▁" else None} - {None}
            return found.pop() if len(found) == 1 else None

        ordered = (sorted(top, key=lambda entry: -entry[1]) for top in tops)
        return [{token: value for name, value in top if (token := identify(name)) is not None} for top in ordered]

    def read(self, reply: Reply) -> Reading:
        """The server's own tokens count only where they spell its text."""
        text = self.decoded(reply.text)
        ids = [self.identify(token) for token in reply.tokens]
        known = [token for token in ids if token is not None]
        if known and known == list(reply.tokens) and self._alike(self.text(known), text):
            return Reading(known, True)
        # Names that come with log-probabilities are one for each token, as the pieces of a stream need not be.
        if (
            known
            and len(known) == len(ids) == len(reply.tops)
            and self.raw_space != "▁"
            and self._alike(self.text(known), text)
        ):
            return Reading(known, True)
        pieces = [
            (self.decoded(name), token) for name, token in zip(reply.tokens, ids, strict=True) if isinstance(name, str)
        ]
        # A stream may be cut at words, not at tokens. And a character that spans tokens comes as one piece.
        by_token = all(token is not None or not piece.isascii() or not piece for piece, token in pieces)
        if not (by_token and "".join(piece for piece, _ in pieces).strip() == text.strip()):
            return Reading(self.split(text), False, guessed=True)
        found: list[int] = []
        for piece, token in pieces:
            part = self.split(piece) if token is None else [token]
            found += part
            if token is None and (not part or self.text(part) != piece):
                break
        return Reading(found, False)

    def split(self, text: str) -> list[int]:
        """The usual ids of `text` in the middle of a text, up to any broken character."""
        text = text.partition(BROKEN)[0]
        for lead in ("", "\n", "a"):
            skipped = len(self.tokenizer.encode(lead, add_special_tokens=False).ids)
            ids: list[int] = self.tokenizer.encode(lead + text, add_special_tokens=False).ids[skipped:]
            if self.text(ids) == text:
                return ids
        return []

    def _alike(self, spelt: str, text: str) -> bool:
        """Servers differ in what they make of markers, padding, outer spaces and bytes that are no character."""

        def plain(text: str) -> str:
            for token in self._markers:
                text = text.replace(token, "")
            return "".join(each for each in text if each.isascii() and each.isalnum())

        return SequenceMatcher(None, plain(spelt), plain(text)[: 2 * len(spelt) + 8], autojunk=False).ratio() > 0.8

    @cached_property
    def _markers(self) -> list[str]:
        return [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]

    @cached_property
    def _by_text(self) -> dict[str, int]:
        """Of two ids with one text, the later wins: SentencePiece lists its fallback bytes first."""
        return {token_name(spelt): token for token in range(self.vocabulary) if (spelt := self._bytes(token))}
