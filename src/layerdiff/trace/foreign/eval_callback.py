"""The text that llama.cpp's `llama-eval-callback` prints: of each tensor, the first and last three along each axis."""

import math
import re
from collections.abc import Sequence

from layerdiff.errors import InputError
from layerdiff.trace.foreign.digits import NUMBER, parse_numbers, type_named
from layerdiff.trace.trace import Record, Trace

EDGE = 3
HEADER = re.compile(
    r"(?:common_debug_cb_eval|ggml_debug):\s*+(?P<name>.{0,128}?) = \((?P<type>\w+)\)\s*(?P<op>\w+)"
    r"\((?P<sources>.{0,512})\) = \{(?P<sizes>[0-9]{1,9}(?:, [0-9]{1,9}){1,3})\}"
)
_SOURCE = re.compile(r"(?:, )?([^{}]+)\{[0-9, ]*\}")
# The four decimals tell a row from a bracketed time in a log's prefix.
_ROW = re.compile(rf"\[\s*+((?:(?:{NUMBER}|\.\.\.)\s*+(?:,\s*+)?)++)\],\s*$")
_NUMBER = re.compile(NUMBER)
_STEP = 1e-4
_LAST = "result_output"


def read_eval_callback(lines: Sequence[str], origin: str, tokens: list[int]) -> Trace:
    blocks: list[tuple[re.Match[str], list[str]]] = []
    for line in lines:
        if "= (" in line and (header := HEADER.search(line)):
            blocks.append((header, []))
        elif blocks and "]," in line and (row := _ROW.search(line)):
            blocks[-1][1].extend(_NUMBER.findall(row[1]))
    records, broken = [], []
    for header, numbers in blocks:
        full = [int(size) for size in reversed(header["sizes"].split(","))]
        shape = tuple(min(size, 2 * EDGE) for size in full)
        attributes = {"op": header["op"], "sources": _SOURCE.findall(header["sources"]), "full_shape": full}
        if len(numbers) == math.prod(shape):
            values = parse_numbers(numbers).reshape(shape)
            type_name = type_named(header["type"]) or "float32"
            records.append(Record.holding(header["name"], values, type=type_name, step=_STEP, attributes=attributes))
        elif numbers or header is blocks[-1][0]:  # quantised tensors are listed with no values
            broken.append(header)
    if not records:
        raise InputError(f"{origin} lists llama.cpp's tensors, but none of their values. Save all of its output.")
    damage = f"the log ends inside {broken.pop()['name']}" if broken and broken[-1] is blocks[-1][0] else ""
    if not damage and all(header["name"] != _LAST for header, _ in blocks):
        damage = f"the log ends after {records[-1].name}"
    gaps = [f"Other output broke up the values of {len(broken)} tensors, first {broken[0]['name']}."] if broken else []
    return Trace(origin, records, [tokens] if tokens else [], {"engine": "eval_callback"}, damage, gaps)
