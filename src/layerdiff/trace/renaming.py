"""The user's own map from an engine's labels to node names: `--names`."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.trace.trace import Trace
from layerdiff.untrusted import parsing, read_whole

Names = Mapping[str, str | Sequence[str]] | str | os.PathLike[str] | Iterable[str] | None
NameMap = dict[str, list[str]]
"""For each label, the nodes that its tensors hold in turn. An empty name leaves a tensor out."""

FUSED = "+"
"""Joins the nodes that one tensor holds."""

_NUMBER = re.compile(r"\{\w*\}")
_ADVICE = 'Write lines of TOML such as "blk{N}" = "layers.{N}.out", with the label in quotes.'


def read_names(names: Names) -> NameMap:
    """From a mapping, a TOML file of one, or `LABEL=NODE` pairs, which commas may join."""
    if names is None or isinstance(names, Mapping):
        return _checked(names or {}, "names")
    pairs: NameMap = {}
    for item in [os.fspath(names)] if isinstance(names, str | os.PathLike) else names:
        if os.path.isfile(item):
            with parsing(item, "a map of names", _ADVICE):
                pairs |= _checked(tomllib.loads(read_whole(Path(item)).decode("utf-8-sig")), item)
            continue
        for pair in item.split(","):
            label, _, node = (part.strip() for part in pair.rpartition("="))
            if not label:
                raise InputError(f"--names {pair!r} is neither a file nor LABEL=NODE. Try 'blk{{N}}=layers.{{N}}.out'.")
            pairs[label] = [node]
    return pairs


def rename(traces: list[Trace], names: Names) -> list[Trace]:
    """`{N}` in a label stands for a number, which goes where the node's name has it."""
    known = dict.fromkeys(record.name for trace in traces for record in trace.records)
    renamed: NameMap = {}
    for label, nodes in read_names(names).items():
        renamed |= {label: nodes} if label in known else _numbered(label, nodes, list(known))
    return [_renamed(trace, renamed) for trace in traces] if renamed else traces


def _numbered(label: str, nodes: list[str], known: list[str]) -> NameMap:
    pattern = re.compile(r"(?>0*([0-9]+))".join(map(re.escape, _NUMBER.split(label))))
    matches = [match for match in map(pattern.fullmatch, known) if match]
    if not matches:
        raise InputError(
            f"--names: no tensor is called {label!r} (there are {', '.join(map(repr, known[:4]))}). "
            "`layerdiff show` lists the labels."
        )
    return {match[0]: [_NUMBER.sub(match[1], node) for node in nodes] for match in matches}


def _renamed(trace: Trace, names: NameMap) -> Trace:
    turns: dict[str, Iterator[str]] = {label: cycle(nodes) for label, nodes in names.items()}
    records = [
        replace(each, name=next(turns[each.name]), label=each.name) if each.name in turns else each
        for each in trace.records
    ]
    dropped = list(dict.fromkeys(each.label for each in records if each.label and not each.name))
    gaps = [f"Left out, as --names asks: {', '.join(dropped[:3])}{' and more' * (len(dropped) > 3)}."] * bool(dropped)
    return replace(trace, records=[each for each in records if each.name or not each.label], gaps=trace.gaps + gaps)


def _checked(pairs: Mapping[str, Any], origin: str) -> NameMap:
    checked = {}
    for label, value in pairs.items():
        nodes = list(value) if isinstance(value, list | tuple) else [value]
        if not nodes or not all(isinstance(node, str) for node in nodes):
            raise InputError(f"{origin} is not a map of names: {label!r} has no node. {_ADVICE}")
        if not _NUMBER.search(label) and (numbered := next(filter(_NUMBER.search, nodes), None)):
            raise InputError(f"--names: {numbered!r} needs a number, but {label!r} has no {{N}}. Add it to the label.")
        checked[label] = nodes
    return checked
