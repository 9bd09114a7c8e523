"""Explains why the ids that an engine ran are not the ids that it should have run."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product, takewhile
from typing import Any

from tokenizers import Tokenizer

from layerdiff.errors import InputError
from layerdiff.faults.described import DESCRIBED
from layerdiff.finding import Extent, Finding, Status
from layerdiff.models.model import Model
from layerdiff.models.tokenizer import find_tokenizer

_SHOWN = 6


def compare_tokens(model: Model, actual: list[int], expected: list[int], names: tuple[str, str]) -> list[Finding]:
    """Either list may go on after the other ends: engines generate, and crash. `names` are for the error message.

    Raises InputError where the two are not the same text.
    """
    if _alike(actual, expected):
        return []
    tokenizer = find_tokenizer(model.files)
    bos = bos_token(model, tokenizer)
    leading = [len(list(takewhile(lambda token: token == bos, ids))) for ids in (actual, expected)]
    # A leading BOS may be missing, or there in pieces, so try the fewest changes first.
    for added, lost in sorted(product(range(leading[0] + 1), range(leading[1] + 1)), key=sum):
        if added and lost:
            continue
        rest = _compare_text(tokenizer, actual[added:], expected[lost:], added)
        if rest is None:
            continue
        if not added and not lost:
            return rest
        fault = "tokens.bos_missing" if lost else "tokens.bos_doubled" if leading[1] else "tokens.bos_unwanted"
        return [_finding(fault, "reproduced", tokenizer, actual, expected, 0), *rest]
    first = _first_difference(actual, expected)
    raise InputError(
        f"{names[0]} and {names[1]} are different inputs: at position {first} they have "
        f"{_shown(tokenizer, actual[first:])} and {_shown(tokenizer, expected[first:])}. "
        "Give the exact input that the engine ran, with its chat template, or give none where the trace has its ids."
    )


def _compare_text(
    tokenizer: Tokenizer | None, actual: list[int], expected: list[int], offset: int
) -> list[Finding] | None:
    """None where the two do not spell the same text."""
    if _alike(actual, expected):
        return []
    if tokenizer is None or not actual or not expected:
        return None

    def spelt(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    def same(spell: Callable[[list[int]], str]) -> bool:
        text = spell(expected)
        return spell(actual).startswith(text) and any(
            spell(actual[:stop]) == text for stop in range(len(actual), 0, -1)
        )

    exact = same(spelt)
    if not exact and not same(lambda ids: "".join(spelt(ids).split())):
        return None
    fault = "tokens.boundaries" if exact else "tokens.spaces"
    status: Status = "reproduced"
    if (set(expected) - set(actual)) & tokenizer.get_added_tokens_decoder().keys():
        fault = "tokens.special_split"
        status = "reproduced" if _splits_alike(tokenizer, actual, expected, spelt) else "partial"
    return [_finding(fault, status, tokenizer, actual, expected, offset)]


def _splits_alike(
    tokenizer: Tokenizer, actual: list[int], expected: list[int], spelt: Callable[[list[int]], str]
) -> bool:
    """Whether encoding with no regard for special tokens gives the engine's ids."""
    kept = min(_first_difference(actual, expected), len(tokenizer.encode("").ids))  # the BOS that is not text
    tokenizer.encode_special_tokens = True
    try:
        return _alike(actual[kept:], tokenizer.encode(spelt(expected[kept:]), add_special_tokens=False).ids)
    finally:
        tokenizer.encode_special_tokens = False


def _finding(
    fault_id: str, status: Status, tokenizer: Tokenizer | None, actual: list[int], expected: list[int], offset: int
) -> Finding:
    first = _first_difference(actual, expected)
    parameters = {"position": first + offset, "engine": actual[first:][:_SHOWN], "model": expected[first:][:_SHOWN]}
    does, needs = _shown(tokenizer, actual[first:]), _shown(tokenizer, expected[first:])
    fault = DESCRIBED[fault_id]
    cause = replace(fault.cause(does, status, **parameters), model_needs=needs)
    place = f"the input, from position {first + offset}: {does}, where the model needs {needs}"
    return Finding(fault.explanation, causes=[cause], scope=Extent(place))


def bos_token(model: Model, tokenizer: Tokenizer | None) -> Any:
    framing = tokenizer.encode("").ids if tokenizer else []
    declared = model.files.metadata.get("tokenizer.ggml.bos_token_id", model.files.config.get("bos_token_id"))
    return framing[0] if framing and declared is None else declared


def _alike(first: list[int], second: list[int]) -> bool:
    return bool(first and second) and _first_difference(first, second) == min(len(first), len(second))


def _first_difference(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _shown(tokenizer: Tokenizer | None, ids: list[int]) -> str:
    if tokenizer is None:
        return str(ids[:_SHOWN])
    return " ".join(repr(tokenizer.decode([token], skip_special_tokens=False)) for token in ids[:_SHOWN])
