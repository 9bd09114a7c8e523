"""Turns text into ids with one of the catalogue's faults of tokenisation."""

from collections.abc import Callable

from tokenizers import Tokenizer

from layerdiff.errors import InputError
from layerdiff.inputs.comparison import bos_token
from layerdiff.inputs.given import encode_prompt
from layerdiff.models.model import Model
from layerdiff.models.tokenizer import load_tokenizer

Encoder = Callable[[str, bool], list[int]]
"""Takes a text, and whether to add BOS where the model wants it."""

TOKEN_FAULTS = tuple(
    f"tokens.{name}" for name in ("bos_missing", "bos_doubled", "bos_unwanted", "special_split", "boundaries", "spaces")
)


def faulty_encoder(model: Model, fault: str) -> Encoder:
    tokenizer = load_tokenizer(model.files)
    name = fault.removeprefix("tokens.")
    tokenizer.encode_special_tokens = name == "special_split"
    bos = _first_token(model, tokenizer, fault) if name.startswith("bos") else None

    def encode(text: str, framed: bool) -> list[int]:
        ids = encode_prompt(tokenizer, " " * (name == "spaces") + text, framed)
        if name == "boundaries":
            return [part for token in ids for part in _cut(tokenizer, token)]
        if bos is None:
            return ids
        return ids[ids[0] == bos and len(ids) > 1 :] if name == "bos_missing" else [bos, *ids]

    return encode


def _first_token(model: Model, tokenizer: Tokenizer, fault: str) -> int:
    bos = bos_token(model, tokenizer)
    wanted = tokenizer.encode("").ids[:1] == [bos]
    if not isinstance(bos, int) or wanted == fault.endswith("unwanted"):
        state = "wants" if wanted else "does not want" if bos is not None else "has no"
        raise InputError(f"{fault} cannot be planted, since the model {state} BOS. Choose another fault.")
    return bos


def _cut(tokenizer: Tokenizer, token: int) -> list[int]:
    """The token without its last character, and that character, if both are tokens."""
    piece = tokenizer.id_to_token(token) or ""
    head, last = tokenizer.token_to_id(piece[:-1]), tokenizer.token_to_id(piece[-1:])
    return [token] if head is None or last is None or token in tokenizer.get_added_tokens_decoder() else [head, last]
