"""Lines that an engine prints by hand: a label, then first values, statistics or a printed array."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from layerdiff.trace.foreign.digits import NUMBER, Printed

_WHOLE = rf"{NUMBER}(?![-:\[])"  # not run into by another line's date or tag
_ROW = rf"{_WHOLE}(?:[\s,;]++{_WHOLE})++"
_OPENING = r"(?:\b(?i:tensor|array)\()?(?P<brackets>[\[{]{0,8})"
_VALUES = re.compile(
    r"(?:\[(?:(?:0|-1|\.\.\.),\s*+){0,3}\s*+(?P<first>[0-9]{1,9})?\s*+(?:\.\.\.?=?|:|-)\s*(?P<last>[0-9]+)\s*\]\s*+[:=]?"
    r"|(?<![0-9])[:=]|[:=|](?=[\s\[{])|(?<=[\w\])])\s(?=\s*+(?:[\[{tTaA]|[-+]?[0-9]*\.[0-9])))"
    rf"\s*+{_OPENING}\s*+(?P<values>{_ROW})"
)
_ARRAY = re.compile(rf"(?:[\s\[\],;]|\.\.\.|{NUMBER})*+")
_ONLY_VALUES = re.compile(rf"\s*+{_OPENING}{_ARRAY.pattern}(?:\)|(?:device|dtype|grad_fn|shape)=.*)?\s*")
_INDENT = re.compile(r"\s\s+")
_DECIMAL_COMMA = re.compile(r"(?<![0-9,.])([0-9]++),(?=[0-9]{2,}+(?![.]|,[0-9]))")
_DECIMAL_POINT = re.compile(r"[0-9]\.[0-9]")
_CLOSING = re.compile(r"[\s,]*+(?:[\]}…]|\.\.\.)")
_ROW_START = re.compile(rf"\[\s*+({_ROW})")
_ROWS_LEFT_OUT = re.compile(r"\],?\s*+\.\.\.")
_THIRD_AXIS = re.compile(r"\]\][\s,.]*+\[")
_TYPE = re.compile(r"\bd?type\s*[=:]\s*(?:\w+\.)?(\w+)")
_STATISTIC = re.compile(rf"\b(min|max|mean|avg|std|rms|sum)\s*[=:]\s*({_WHOLE})", re.IGNORECASE)
_NUMBER = re.compile(NUMBER)
_POSITION = re.compile(r"[\[(]?(?:\b|_)(?:tok|token|token_idx|pos|position)[\s=:#]*([0-9]{1,9})\b[\])]?", re.IGNORECASE)
# What loggers put before a message: tags, times, levels, source lines, a container's name. A layer ends it.
_PREFIX = re.compile(
    r"(?:(?!\[?(?i:layers?|l|blk|block)[ _.=]?[0-9]+\b)"
    r"(?:\s+|\[[^\]]*\]+:?|\([^)]*\)(?=\s)|[^|]*\|(?=\s)|[^\w\s\[]+(?=\s)"
    r"|[0-9][-0-9:.,/TZ+]{6,}(?=\s)|[A-Z][a-z]{2} +[0-9]+ [0-9:]{8} \S+|[IWED][0-9]{4} [0-9:.]+ +[0-9]+"
    r"|(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|[IWED]|std(?:out|err)(?: F)?)(?::[\w.]+:|:|(?=\s))"
    r"|[\w./:-]+(?:\[[0-9]+\])?[:\]](?=\s+\S)))*"
)
_SIZES = r"(?:torch\.Size\()?[\[(][0-9]+(?:\s*[,x×]\s*[0-9]*)++[\])]\)?|torch\.Size\(\[[0-9]*\]\)"
# What stands between a label and its values.
_FILLER = re.compile(
    r"\b(?:shape|size|dims?|d?type|device|n|len|numel|count|l2|absmax|nans?|infs?|zeros)\s*[=:]\s*"
    rf"(?:{_SIZES}|\[[0-9]*\]|[\w.:'+-]+)|(?<=[:,])\s*norm\s*[=:]\s*{NUMBER}|(?:\bshape\s*)?(?:{_SIZES})"
    r"|\(?\bfirst[ _]?[0-9]+(?: (?:values|elements))?\)?|\b(?:stats|statistics|values)\s*$",
    re.IGNORECASE,
)
_PUNCTUATION = " \t:=,;|-"
_FEWEST_VALUES, _FEWEST_ZEROS = 3, 5
_LONGEST_HEAD = 1000  # of prefix and label; telling them apart takes quadratic time


def join_arrays(lines: Iterable[str]) -> list[str]:
    """Put on one line each array that is wrapped, or that starts below its label."""
    groups: list[list[str]] = []
    depth, waiting = 0, False
    for line in lines:
        line = _without_prefix(line) if depth > 0 and _VALUES.search(groups[-1][0], 0, _LONGEST_HEAD) else line
        if (depth > 0 or (waiting and line.strip())) and _ONLY_VALUES.fullmatch(line):
            groups[-1].append(line)
            waiting = False
        else:
            groups.append([line])
            depth, waiting = 0, line.rstrip().endswith((":", "="))
        depth += line.count("[") - line.count("]")
    return [" ".join(group) for group in groups]


def _without_prefix(line: str) -> str:
    """A logger may put its prefix before each line of an array. Those lines are indented."""
    starts = (0, *(match.end() for match in islice(_INDENT.finditer(line), 8)))
    return next((line[start:] for start in starts if _ONLY_VALUES.fullmatch(line, start) and "." in line[start:]), line)


def read_line(line: str) -> list[Printed]:
    with_points, commas = _DECIMAL_COMMA.subn(r"\1.", line)  # printf follows the locale
    line = with_points if commas > max(len(_DECIMAL_POINT.findall(line)), 1) else line
    statistics = list(_STATISTIC.finditer(line))
    statistics = statistics if len(statistics) > 1 else []
    values = next(filter(_holds_values, _VALUES.finditer(line)), None)
    starts = [match.start() for match in (values, *statistics) if match]
    if not starts or min(starts) > _LONGEST_HEAD:
        return []
    head = line[: min(starts)]
    position, declared, label = _POSITION.search(head), _TYPE.search(line), _label(head)
    if not any(map(str.isalpha, label)):
        return []
    blank = Printed(label, (), int(position[1]) if position else None, declared[1] if declared else "")
    result = [_with_values(blank, values, line)] if values else []
    if statistics:
        keys = [match[1].lower().replace("avg", "mean") for match in statistics]
        result.append(replace(blank, numbers=[match[2] for match in statistics], attributes={"statistics": keys}))
    return result


def _holds_values(match: re.Match[str]) -> bool:
    """A few whole numbers are sizes, ids or counts, unless a range of indices stands before them."""
    numbers = _NUMBER.findall(match["values"])
    whole = all(number.lstrip("-+").isdecimal() for number in numbers)
    zeros = len(numbers) >= _FEWEST_ZEROS and not "".join(numbers).strip("-0")
    return bool(match["last"]) or zeros or (len(numbers) >= _FEWEST_VALUES and not whole)


def _label(head: str) -> str:
    head = _FILLER.sub(" ", _POSITION.sub(" ", head).strip(_PUNCTUATION)).strip(_PUNCTUATION)
    prefix = _PREFIX.match(head)
    return " ".join((head[prefix.end() if prefix else 0 :] or head).split())


def _with_values(blank: Printed, match: re.Match[str], line: str) -> Printed:
    # Values from the middle of a row are no node's first values, so they get a name of their own.
    suffix = f"[{match['first']}..]" if int(match["first"] or 0) else ""
    first = replace(blank, name=blank.name + suffix, numbers=_NUMBER.findall(match["values"]))
    first = replace(first, closed=bool(_CLOSING.match(line, match.end())))
    array = _ARRAY.match(line, match.start("brackets"))
    # Which of three axes counts the tokens is not known, but the first row is the first token's in any order.
    if len(match["brackets"]) < 2 or not array or "]]" not in array[0] or _THIRD_AXIS.search(array[0]):
        return first
    rows = [_NUMBER.findall(row) for row in _ROW_START.findall(array[0])]
    if len(set(map(len, rows))) != 1 or blank.position is not None:
        return first
    attributes = {**first.attributes, "elided": True} if _ROWS_LEFT_OUT.search(array[0]) else first.attributes
    return replace(first, numbers=[number for row in rows for number in row], rows=len(rows), attributes=attributes)
