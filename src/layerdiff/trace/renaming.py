"""The user's own map from an engine's labels to node names: `--names`."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from layerdiff.errors import InputError
from layerdiff.trace.trace import Trace
from layerdiff.untrusted import parse_json, parsing, read_whole

Names = Mapping[str, str] | str | os.PathLike[str] | Iterable[str] | None

_NUMBER = re.compile(r"\{\w*\}")


def read_names(names: Names) -> dict[str, str]:
    """From a mapping, a JSON file of one, or `LABEL=NODE` pairs, which commas may join."""
    if names is None or isinstance(names, Mapping):
        return dict(names or {})
    pairs: dict[str, str] = {}
    for item in [os.fspath(names)] if isinstance(names, str | os.PathLike) else names:
        if os.path.isfile(item):
            pairs |= _read_file(Path(item))
            continue
        for pair in item.split(","):
            label, _, node = (part.strip() for part in pair.rpartition("="))
            if not label or not node:
                raise InputError(f"--names {pair!r} is neither a file nor LABEL=NODE. Try 'blk{{N}}=layers.{{N}}.out'.")
            pairs[label] = node
    return pairs


def rename(traces: list[Trace], names: Names) -> list[Trace]:
    """`{N}` in a label stands for a number, which goes where the node's name has it."""
    known = list(dict.fromkeys(record.name for trace in traces for record in trace.records))
    renamed: dict[str, str] = {}
    for label, node in read_names(names).items():
        pattern = re.compile(r"0*([0-9]+)".join(map(re.escape, _NUMBER.split(label))))
        if _NUMBER.search(node) and not pattern.groups:
            raise InputError(f"--names: {node!r} needs a number, but {label!r} has no {{N}}. Add it to the label.")
        matches = [match for match in map(pattern.fullmatch, known) if match]
        if not matches:
            raise InputError(
                f"--names: no tensor is called {label!r} (there are {', '.join(map(repr, known[:4]))}). "
                "`layerdiff show` lists the labels."
            )
        renamed |= {match[0]: _NUMBER.sub(match[1], node) if pattern.groups else node for match in matches}
    if not renamed:
        return traces
    return [
        replace(trace, records=[replace(each, name=renamed.get(each.name, each.name)) for each in trace.records])
        for trace in traces
    ]


def _read_file(path: Path) -> dict[str, str]:
    with parsing(path, "a map of names", 'Write it as JSON, such as {"blk{N}": "layers.{N}.out"}.'):
        pairs = parse_json(read_whole(path), path)
        if not isinstance(pairs, dict) or not all(isinstance(node, str) for node in pairs.values()):
            raise ValueError("it is not an object of strings")
        return pairs
