"""llama-orch's two kinds of JSON line, anywhere in a log."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from layerdiff.trace.foreign.digits import NUMBER, Printed

_KEY = re.compile(r'"(?:chk|checkpoint|token_idx|tok)"\s*:')
_VALUES = re.compile(rf'"values"\s*:\s*\[\s*+((?:(?:"?{NUMBER}"?|null)\s*+(?:,\s*+)?)++)\]')
_VALUE = re.compile(f"{NUMBER}|null")
_BETWEEN = re.compile(r"(?<=\})[\s,]*(?=\{)")
_DECODER = json.JSONDecoder()


@dataclass
class JsonLines:
    runs: dict[str, list[Printed]] = field(default_factory=dict)
    """By the engine that wrote them."""
    broken: list[int] = field(default_factory=list)
    """The numbers of the lines that could not be read."""


def read_json_lines(lines: Sequence[str]) -> JsonLines:
    result = JsonLines()
    # Two writers can lose the line break between their objects.
    for number, line in ((number, part) for number, text in enumerate(lines, 1) for part in _BETWEEN.split(text)):
        key = _KEY.search(line)
        if not key or (line.rstrip().endswith("}") and '"values"' not in line):
            continue
        # The values are read apart: C prints nan and inf, which are not JSON, and the digits themselves matter.
        values = _VALUES.search(line)
        try:
            if values is None:
                raise ValueError
            text = f'{line[: values.start()]}"values": 0{line[values.end() :]}'
            entry = _DECODER.raw_decode(text, line.rindex("{", 0, min(key.start(), values.start())))[0]
            position = entry.get("tok", entry.get("token_idx"))
            printed = Printed(
                str(entry["chk" if "chk" in entry else "checkpoint"]),
                [each.replace("null", "nan") for each in _VALUE.findall(values[1])],
                None if position is None else int(position),
                str(entry.get("dtype", "")),
            )
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            result.broken.append(number)
            continue
        result.runs.setdefault(str(entry.get("ref", "")), []).append(printed)
    return result
