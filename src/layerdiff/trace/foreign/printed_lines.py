"""Lines that an engine prints by hand: a label, then first values or statistics."""

import re
from collections.abc import Sequence

from layerdiff.trace.foreign.digits import NUMBER, Printed

_VALUES = re.compile(
    r"(?:\[\s*+(?P<first>[0-9]{1,9})?\s*+(?P<sign>\.\.\.?=?|:|-)\s*(?P<last>[0-9]+)\s*\]\s*+[:=]?|[:=](?=[\s\[{]))"
    rf"\s*+[\[{{]?\s*+(?P<values>{NUMBER}(?:[\s,;]++{NUMBER})++)"
)
_STATISTIC = re.compile(rf"\b(min|max|mean|avg|std|rms|sum)\s*[=:]\s*({NUMBER})", re.IGNORECASE)
_NUMBER = re.compile(NUMBER)
_POSITION = re.compile(r"[\[(]?(?:\b|_)(?:tok|token|token_idx|pos|position)[\s=:#]*([0-9]{1,9})\b[\])]?", re.IGNORECASE)
# What loggers put before a message: tags, times, levels, source lines, a container's name.
_PREFIX = re.compile(
    r"(?:\s+|\[(?!(?i:layer|l|blk|block)[ _]?[0-9]+\])[^\]]*\]+:?|\([^)]*\)(?=\s)|[^|]*\|(?=\s)|[^\w\s\[]+(?=\s)"
    r"|[0-9][-0-9:.,/TZ+]{6,}(?=\s)|[A-Z][a-z]{2} +[0-9]+ [0-9:]{8} \S+|[IWED][0-9]{4} [0-9:.]+ +[0-9]+"
    r"|(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|[IWED]|std(?:out|err)(?: F)?)(?::[\w.]+:|:|(?=\s))"
    r"|[\w./:-]+(?:\[[0-9]+\])?[:\]](?=\s+\S))*"
)
_FILLER = re.compile(r"\(?\bfirst [0-9]+(?: values)?\)?|\b(?:stats|statistics|values)\s*$", re.IGNORECASE)
_FEWEST_VALUES = 3
_LONGEST_HEAD = 1000  # of prefix and label; telling them apart takes quadratic time


def read_printed_lines(lines: Sequence[str]) -> list[Printed]:
    return [printed for line in lines for printed in _read_line(line)]


def is_cut_short(last: Printed, earlier: Sequence[Printed]) -> bool:
    """Whether a last line with no line break was stopped midway, to judge by its own digits and by earlier lines."""
    decimals = [len(number.partition(".")[2]) for number in last.numbers]
    alike = [each for each in earlier if each.attributes.keys() == last.attributes.keys()]
    fewer_digits = len(set(decimals[:-1])) == 1 and decimals[-1] < decimals[0] and last.numbers[-1][-1].isdigit()
    return fewer_digits or any(len(each.numbers) > len(decimals) for each in alike if each.name == last.name)


def _read_line(line: str) -> list[Printed]:
    statistics = list(_STATISTIC.finditer(line))
    statistics = statistics if len(statistics) > 1 else []
    values = _VALUES.search(line)
    numbers = _NUMBER.findall(values["values"]) if values else []
    # A few whole numbers after a colon are sizes, ids or counts.
    if values and not values["last"] and (len(numbers) < _FEWEST_VALUES or "." not in "".join(numbers)):
        values = None
    starts = [match.start() for match in (values, *statistics) if match]
    if not starts or min(starts) > _LONGEST_HEAD:
        return []
    head = line[: min(starts)]
    position = _POSITION.search(head)
    head = _FILLER.sub("", _POSITION.sub(" ", head).strip(" \t:=,-")).strip(" \t:=,-")
    prefix = _PREFIX.match(head)
    label = " ".join((head[prefix.end() if prefix else 0 :] or head).split())
    row = int(position[1]) if position else None
    result = []
    if values and label:
        # Values from the middle of a row are no node's first values, so they get a name of their own.
        suffix = f"[{values['first']}..]" if int(values["first"] or 0) else ""
        result.append(Printed(label + suffix, numbers, row))
    if statistics and label:
        keys = [match[1].lower().replace("avg", "mean") for match in statistics]
        result.append(Printed(label, [match[2] for match in statistics], row, attributes={"statistics": keys}))
    return result
