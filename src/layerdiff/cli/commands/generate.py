"""`layerdiff generate`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from unicodedata import category

import typer

from layerdiff.cli.builtin_options import ContextOption, DeviceOption, FaultOption, ThreadsOption, announce_fault
from layerdiff.cli.options import FaultsOption, ModelOption
from layerdiff.errors import InputError
from layerdiff.finding import EXIT_STATUS
from layerdiff.report.text import counted, printable

if TYPE_CHECKING:
    from layerdiff.engine.generation import Generation, Prompt


def command(
    model: ModelOption,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to continue.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="IDS", help="The ids to continue: '1,2,3'.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send --prompt as a user's turn, in the template.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message. Implies --chat.")] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens to make.")] = 128,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(metavar="N", help="Keep the N likeliest tokens; 0 keeps all.")] = 0,
    top_p: Annotated[float, typer.Option(metavar="P", help="Keep the likeliest tokens that reach this mass.")] = 1.0,
    min_p: Annotated[float, typer.Option(metavar="P", help="Keep tokens above this share of the likeliest.")] = 0.0,
    repetition_penalty: Annotated[float, typer.Option(metavar="X", help="On the tokens seen so far.")] = 1.0,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same text.")] = 0,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the text.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="DIR", help="Record every forward call here.")] = None,
    context: ContextOption = None,
    threads: ThreadsOption = None,
    device: DeviceOption = None,
    fault: FaultOption = None,
    faults: FaultsOption = None,
) -> None:
    """Generate text with the built-in engine."""
    from layerdiff.api.generate import generate, load_engine
    from layerdiff.engine.decoding import Decoding
    from layerdiff.engine.sampler import InferenceFailed

    given = _prompt(prompt, tokens, chat, system)
    decoding = Decoding(
        repetition_penalty=repetition_penalty,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        max_tokens=max_tokens,
        stop=stop or (),
        seed=seed,
        ignore_eos=ignore_eos,
    )
    engine = load_engine(model, context=context, threads=threads, device=device, fault=fault, faults=faults or ())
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
