"""The input as users give it."""

import operator
import re
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.inputs.default import default_run
from layerdiff.models.model import Model
from layerdiff.models.tokenizer import load_tokenizer
from layerdiff.untrusted import parsing

Tokens = Any
"""Ids as text (`"1,2,3;4"`), as a sequence or array, or as one sequence for each forward call."""

_EXAMPLE = "Write ids as '1,2,3;4;5', with ';' between forward calls, or give text with --prompt."


@dataclass(frozen=True)
class GivenInput:
    tokens: Run | None
    prompt: Run | None
    """The prompt as the model's tokenizer encodes it, in one call."""
    length: int | None

    @property
    def run(self) -> Run | None:
        return self.tokens or self.prompt

    def run_or_default(self, model: Model) -> Run:
        run = self.run or default_run(model, self.length)
        model.check_input(run)
        return run


def read_input(model: Model, tokens: Tokens = None, prompt: str | None = None, length: int | None = None) -> GivenInput:
    if length is not None and (tokens is not None or prompt is not None):
        raise InputError("--length sizes the default input. Leave it out when you give --tokens or --prompt.")
    given = GivenInput(
        None if tokens is None else parse_tokens(tokens), None if prompt is None else _encode(model, prompt), length
    )
    if given.run:
        model.check_input(given.run)
    return given


def parse_tokens(tokens: Tokens) -> Run:
    try:
        calls = _from_text(tokens) if isinstance(tokens, str) else _from_sequence(tokens)
        if not any(calls):
            raise InputError(f"--tokens holds no ids. {_EXAMPLE}")
        limits.TOKENS.check(sum(map(len, calls)), "--tokens")
        return Run.from_calls([call for call in calls if call])
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"--tokens holds something other than token ids. {_EXAMPLE}") from None


def format_tokens(run: Run) -> str:
    return ";".join(",".join(map(str, call)) for call in run.as_calls())


def _from_text(text: str) -> list[list[int]]:
    """Also takes what Python, NumPy and PyTorch print. `[[1, 2], [3]]` is two calls."""
    text = re.sub(r"\b(tensor|array)\(", "", re.sub(r"\]\s*+,?\s*+\[", ";", text))
    calls = [re.findall(r"[^\s,\[\](){}]+", call) for call in text.split(";")]
    for word in (word for call in calls for word in call):
        if not re.fullmatch(r"-?[0-9]+", word):
            raise InputError(f"--tokens holds {word[:40]!r}, which is not a token id. {_EXAMPLE}")
    return [list(map(int, call)) for call in calls]


def _from_sequence(tokens: Any) -> list[list[int]]:
    items = [each.tolist() if hasattr(each, "tolist") else each for each in tokens]
    calls = items if any(hasattr(each, "__iter__") for each in items) else [items]
    return [[operator.index(token) for token in call] for call in calls]


def encode_prompt(tokenizer: Tokenizer, prompt: str, framed: bool = True) -> list[int]:
    """`framed` adds BOS where the model wants it."""
    if re.search("[\ud800-\udfff]", prompt):  # how Python hands over bytes that are not UTF-8
        raise InputError("--prompt is not valid UTF-8. Correct it, or give ids with --tokens.")
    with parsing("The model's tokenizer", "fit for this prompt", "Give ids with --tokens."):
        ids: list[int] = tokenizer.encode(prompt, add_special_tokens=framed).ids
    if not ids:
        raise InputError("--prompt is empty. Give some text.")
    return ids


def _encode(model: Model, prompt: str) -> Run:
    ids = encode_prompt(load_tokenizer(model.files), prompt)
    limits.TOKENS.check(len(ids), "--prompt")
    return Run.from_calls([ids])
