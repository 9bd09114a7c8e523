"""The input for users who give none."""

import numpy as np
from tokenizers import Tokenizer

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.models.tokenizer import find_tokenizer

DEFAULT_LENGTH = 64
_DECODE_STEPS = 8

# Real text gives real attention patterns and outliers. The first 64 tokens hold prose, digits, code and other
# scripts, and end on a recall of the start, so that the decode steps look far back.
_PASSAGES = (
    "Captain Mireille Okafor left Zürich in 1987 with 42 brass keys.",
    "\ndef area(r): return 3.14 * r ** 2\n",
    "«Où est 東京?» she asked.",
    " Who left with the keys? It was Captain Mireille Okafor, of course.",
    " Glaciers carve valleys slowly, and the rubble they leave behind is called a moraine.",
    "\nSELECT name, COUNT(*) FROM harbours WHERE depth > 12 GROUP BY name;\n",
    " Whisk two eggs, fold in the flour, and bake for twenty minutes.",
    " Der Zug nach Wien fährt heute leider nicht ab.",
    '\n{"id": 7, "tags": ["red", "heavy"], "valid": true}\n',
    " If every square is a rectangle, must every rectangle be a square? No!",
    " The committee postponed its vote until Thursday, citing a lack of evidence.",
    "\n- first, unplug the router\n- then wait (about 30 s)\n",
    " Mañana habrá lluvia en la costa y nieve en las montañas.",
    " An enzyme lowers the energy that a reaction needs without being used up.",
    ' "Don\'t touch that," whispered the violinist, but the cat had other plans.',
    "\nfor (int i = 0; i < n; i++) total += weights[i];\n",
)


def default_run(model: Model, length: int | None = None) -> Run:
    """A prefill of odd length, a second chunk, then decode steps."""
    if length is None:
        length = min(DEFAULT_LENGTH, model.longest_input or DEFAULT_LENGTH)
    if length < 1:
        raise InputError(f"--length is {length}. Ask for at least one token.")
    limits.TOKENS.check(length, "--length")
    generator = np.random.default_rng(0)
    tokenizer = find_tokenizer(model.files)
    tokens = _text_tokens(tokenizer, length, generator) if tokenizer else []
    if len(tokens) < length or max(tokens) >= model.vocabulary:
        tokens = generator.integers(model.vocabulary, size=length).tolist()
    sizes = _call_sizes(length)
    return Run(np.array(tokens, np.int64), np.repeat(np.arange(len(sizes)), sizes))


def _text_tokens(tokenizer: Tokenizer, length: int, generator: np.random.Generator) -> list[int]:
    rounds = length // (5 * len(_PASSAGES))  # no passage is shorter than five words
    text = "".join([*_PASSAGES, *(each for _ in range(rounds) for each in generator.permutation(_PASSAGES))])
    return list(tokenizer.encode(text).ids[:length])


def _call_sizes(length: int) -> list[int]:
    steps = min(_DECODE_STEPS, length // 4)
    # An odd size fills no tile evenly.
    prefill = (length - steps) * 2 // 3 | 1
    return [size for size in (prefill, length - steps - prefill, *[1] * steps) if size]
