"""`layerdiff generate`"""

import sys
from dataclasses import fields
from typing import TYPE_CHECKING, Any
from unicodedata import category

import click

from layerdiff.cli.options import BUILTIN_ENGINE, MODEL, setting
from layerdiff.cli.output import announce_fault
from layerdiff.errors import InputError
from layerdiff.finding import EXIT_STATUS
from layerdiff.report.text import counted, printable

if TYPE_CHECKING:
    from layerdiff.engine.generation import Generation, Prompt


@click.command()
@MODEL
@click.option("--prompt", metavar="TEXT", help="The text to continue.")
@click.option("--tokens", metavar="IDS", help="The ids to continue: '1,2,3'.")
@click.option("--chat", is_flag=True, help="Send --prompt as a user's turn, in the template.")
@click.option("--system", metavar="TEXT", help="A system message. Implies --chat.")
@setting("--max-tokens", 128, "N", "The most tokens to make.")
@setting("--temperature", 0.0, "T", "0 is greedy.")
@setting("--top-k", 0, "N", "Keep the N likeliest tokens; 0 keeps all.")
@setting("--top-p", 1.0, "P", "Keep the likeliest tokens that reach this mass.")
@setting("--min-p", 0.0, "P", "Keep tokens above this share of the likeliest.")
@setting("--repetition-penalty", 1.0, "X", "On the tokens seen so far.")
@click.option("--stop", metavar="TEXT", multiple=True, help="End before this text. Repeatable.")
@setting("--seed", 0, "N", "The same seed gives the same text.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the end of the text.")
@click.option("--trace", metavar="DIR", help="Record every forward call here.")
@BUILTIN_ENGINE
def command(
    prompt: str | None, tokens: str | None, chat: bool, system: str | None, trace: str | None, **options: Any
) -> None:
    """Generate text with the built-in engine."""
    from layerdiff.api.generate import generate, load_engine
    from layerdiff.engine.decoding import Decoding
    from layerdiff.engine.sampler import InferenceFailed

    given = _prompt(prompt, tokens, chat, system)
    decoding = Decoding(**{each.name: options.pop(each.name) for each in fields(Decoding) if each.name in options})
    engine = load_engine(**options)
    announce_fault(engine.planted)
    try:
        generation = generate(engine, given, on_text=_write, trace=trace, **vars(decoding))
    except InferenceFailed as error:
        print(f"\n{error}, so no token can be chosen. `layerdiff check --engine builtin` finds why.", file=sys.stderr)
        sys.exit(EXIT_STATUS["inconclusive"])
    _write("\n")
    print(_summary(generation), file=sys.stderr)


def _prompt(prompt: str | None, tokens: str | None, chat: bool, system: str | None) -> "Prompt":
    from layerdiff.inputs.given import parse_tokens

    chat = chat or system is not None
    if prompt is not None and tokens is None:
        turns = {"system": system, "user": prompt}
        return [{"role": role, "content": text} for role, text in turns.items() if text is not None] if chat else prompt
    if tokens is None or prompt is not None or chat:
        raise InputError("Give either --prompt, with --chat or --system if you wish, or --tokens.")
    ids: list[int] = parse_tokens(tokens).tokens.tolist()
    return ids


def _write(text: str) -> None:
    if sys.stdout.isatty():  # a model's text must not steer the terminal
        text = "".join(printable(each) if category(each) == "Cc" and each not in "\n\t" else each for each in text)
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


def _summary(generation: "Generation") -> str:
    made, reason = len(generation.tokens), generation.stop_reason
    ending = {"EOS": "the end of the text", "STOP_SEQUENCE": "a stop string"}.get(str(reason), "--max-tokens")
    if reason == "MAX_TOKENS" and made < generation.decoding.max_tokens:
        ending = "the end of the context"
    parts = [f"{counted(len(generation.prompt), 'prompt token')} in {generation.prefill_seconds:.2f} s"]
    calls = made - (reason != "EOS")
    parts.append(counted(made, "token") + (f" at {calls / generation.decode_seconds:.0f}/s" if calls > 0 else ""))
    return " · ".join([*parts, f"stopped at {ending}"])
