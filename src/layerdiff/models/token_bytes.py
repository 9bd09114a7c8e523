"""The bytes that each token adds to a text. A token can hold a part of a character, which no `str` can."""

import re
from collections.abc import Callable
from functools import cache

from tokenizers import Tokenizer

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell the other bytes with the characters from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def token_bytes(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """A special token gives its own text, and an id that only pads the vocabulary gives nothing."""
    added, decoder = tokenizer.get_added_tokens_decoder(), tokenizer.decoder
    byte_level = decoder is not None and decoder.decode(["aĠ"]) == "a "

    @cache
    def spell(token: int) -> bytes:
        piece: str = tokenizer.id_to_token(token) or ""
        if byte_level and token not in added and set(piece) <= _BYTE_OF.keys():
            return bytes(map(_BYTE_OF.__getitem__, piece))
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if decoder is not None and token not in added:
            piece = decoder.decode(["a", piece])[1:]  # a decoder may trim the start of a text
        return piece.encode()

    return spell


def token_name(spelt: bytes) -> str:
    """A token's text or, for a part of a character, the name that OpenAI's API gives it."""
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
