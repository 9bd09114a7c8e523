"""Turns tokens into text that is valid UTF-8 and that never shows any part of a stop string."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace

from layerdiff.engine.sampler import Choice


@dataclass(frozen=True)
class Token(Choice):
    text: str = ""
    """The characters that it completes. Those from a stop string on are left out."""


class TextStream:
    """Holds tokens back while they end inside a character, or might be the start of a stop string."""

    def __init__(self, stop_strings: Sequence[str] = ()) -> None:
        self._stop_strings = stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: list[Token] = []
        self.matched: str | None = None
        """The stop string that has ended the text."""

    def add(self, choice: Choice, data: bytes) -> list[Token]:
        """The tokens that are now final."""
        self._held.append(Token(choice.id, choice.logprob, choice.likeliest, self._decoder.decode(data)))
        text = "".join(token.text for token in self._held)
        if found := [(text.index(stop), len(stop), stop) for stop in self._stop_strings if stop in text]:
            end, _, self.matched = min(found)
            return self._release_cut(end)
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop_strings))
        certain, ready = next(doubtful, len(text)), []
        unfinished = bool(self._decoder.getstate()[0])
        while len(self._held) > unfinished and len(self._held[0].text) <= certain:
            ready.append(self._held.pop(0))
            certain -= len(ready[-1].text)
        return ready

    def finish(self) -> list[Token]:
        """All that is still held. An unfinished character becomes U+FFFD."""
        held, self._held = self._held, []
        if held:
            held[-1] = replace(held[-1], text=held[-1].text + self._decoder.decode(b"", final=True))
        return held

    def _release_cut(self, end: int) -> list[Token]:
        cut = []
        while self._held:
            token = self._held.pop(0)
            cut.append(replace(token, text=token.text[:end]))
            end -= len(cut[-1].text)
        return cut
