"""Reads text logs, in which the lines that matter lie among others."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.trace.foreign.broken_lines import read_printed_lines
from layerdiff.trace.foreign.digits import Printed, to_records
from layerdiff.trace.foreign.eval_callback import HEADER, read_eval_callback
from layerdiff.trace.foreign.json_lines import read_json_lines
from layerdiff.trace.foreign.printed_lines import join_arrays
from layerdiff.trace.foreign.runs import choose_run
from layerdiff.trace.trace import Trace

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_IDS = re.compile(
    r"\b(?:(?:token|input)[ _]ids|(?:prompt|input)[ _]tokens)\s*[:=]\s*(?:tensor\(|array\()?\[{0,2} *+"
    r"([0-9]++(?:[, ]++[0-9]++)++)(?:\]{1,2}(?:\)|, \w+=.*)?)?\s*$",
    re.IGNORECASE,
)
_ID_COUNT = re.compile(r"number of input tokens = ([0-9]+)")
_LONE_ID = re.compile(r"(?:^|\s\s)([0-9]+)\s*$")


def read_log(paths: Sequence[Path], origin: str, run: str | None = None) -> Trace:
    limits.LOG_BYTES.check(sum(path.stat().st_size for path in paths), origin)
    text = "\n".join(map(_text_of, paths))
    limits.LINES.check(text.count("\n"), origin)
    lines = _COLOUR.sub("", text).replace("\xa0", " ").split("\n")  # web pages turn spaces into unbreakable ones
    if any(map(HEADER.search, lines)):
        return read_eval_callback(lines, origin, _listed_ids(lines))
    structured = read_json_lines(lines)
    damage, gaps, broken = "", [], structured.broken
    if structured.runs:
        printed = choose_run(structured.runs, run, origin)
        if broken and not any(line.strip() for line in lines[broken[-1] :]):
            damage = f"line {broken.pop()} is cut short"
    else:
        printed, interrupted, cut_short = read_printed_lines(join_arrays(lines))
        damage = f"line {len(lines)} is cut short" if cut_short else ""
        gaps += [f"The later lines of {label}, since other output broke up one of them." for label in interrupted]
    if not printed:
        raise InputError(
            f"{origin} is not a trace, and as text it has no lines of values. "
            "Pass a trace folder, an .npz or .safetensors file, or a log with lines like `embed: 0.12 -0.03 0.5`."
        )
    kept = _first_of_each(printed)
    gaps += [f"{len(broken)} damaged lines of {origin}, first line {broken[0]}."] if broken else []
    if len(kept) < len(printed):
        gaps.append(f"{len(printed) - len(kept)} lines that repeat an earlier line's label and token.")
    ids = next(filter(None, map(_IDS.search, lines)), None)
    calls = [[int(each) for each in re.findall("[0-9]+", ids[1])]] if ids else []
    return Trace(origin, to_records(kept), calls, {"engine": "printed"}, damage, gaps)


def _text_of(path: Path) -> str:
    """PowerShell's `>` writes UTF-16."""
    with path.open("rb") as file:
        return path.read_text(json.detect_encoding(file.read(4)), "replace")


def _first_of_each(printed: Sequence[Printed]) -> list[Printed]:
    kept: dict[object, Printed] = {}
    for index, line in enumerate(printed):
        kept.setdefault(index if line.position is None else (line.name, line.position, *line.attributes), line)
    return list(kept.values())


def _listed_ids(lines: Sequence[str]) -> list[int]:
    """llama.cpp gives their number, then one id on each line."""
    for index, line in enumerate(lines):
        if "input tokens" in line and (count := _ID_COUNT.search(line)):
            following = lines[index + 1 : index + 20 * int(count[1]) + 20]
            ids = [int(match[1]) for match in map(_LONE_ID.search, following) if match][: int(count[1])]
            return ids if len(ids) == int(count[1]) else []
    return []
