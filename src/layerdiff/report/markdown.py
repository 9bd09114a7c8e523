"""The whole report as Markdown, for an issue or a pull request."""

import re
from collections.abc import Iterable, Iterator

from layerdiff.finding import Cause, Finding, NodeResult, Report
from layerdiff.report.explanation import (
    describe_change,
    explain,
    facts,
    headline,
    marked_title,
    parameters,
    particulars,
    progress_made,
    shown_verdict,
)
from layerdiff.report.pairing import PAIRING_COLUMNS, pairing_rows
from layerdiff.report.text import figure, printable
from layerdiff.report.trace_tables import trace_tables

# An underscore between letters or digits is not markup, and node names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)])(?=[-+= ]|$)")
_CAUSE_COLUMNS = ("Cause", "Status", "The engine", "The model needs", "Parameters", "Error left", "Fix", "Same maths")
_NODE_COLUMNS = (
    *("Node", "Engine's name", "Status", "Format", "Shape", "Error", "Noise", "Error ÷ limit", "L2", "L∞"),
    *("Min", "Max", "Mean", "First bad position", "Head", "Channel"),
)


def to_markdown(report: Report) -> str:
    blocks = [f"# layerdiff: {shown_verdict(report)}", escaped(headline(report))]
    if report.baseline:
        changes = report.baseline.changes
        blocks += [f"## Since {escaped(report.baseline.name)}", progress_made(changes)]
        blocks.append(labelled((each.state, describe_change(each)) for each in changes))
    for number, finding in enumerate(report.findings, 1):
        blocks += [f"## {number}. {escaped(marked_title(finding))}", *_finding(finding, report)]
    for title, body in (
        ("Notes", bulleted(report.notes)),
        ("Not checked", bulleted(report.gaps)),
        ("Input", labelled(facts(report))),
        ("Pairing", table(PAIRING_COLUMNS, pairing_rows(report))),
        ("Nodes", table(_NODE_COLUMNS, map(_node_row, report.nodes))),
        *((title, table(rows[0], rows[1:])) for title, rows in trace_tables(report)),
    ):
        blocks += [f"## {title}", body] if body else []
    return "\n\n".join(filter(None, blocks)) + "\n"


def escaped(text: object) -> str:
    return _BLOCK_START.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", printable(text).strip()))


def bulleted(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(line)}" for line in lines)


def labelled(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- **{label.capitalize()}:** {escaped(text)}" for label, text in lines if text)


def table(columns: tuple[str, ...], rows: Iterable[Iterable[object]]) -> str:
    body = [["" if cell is None else escaped(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *body)) if body else ""


def _finding(finding: Finding, report: Report) -> Iterator[str]:
    yield labelled(dict.fromkeys([*explain(finding, report), ("shape", finding.shape)]))
    yield table(_CAUSE_COLUMNS, map(_cause_row, finding.causes))
    yield labelled(particulars(finding))


def _cause_row(cause: Cause) -> Iterable[object]:
    left = None if cause.error is None else figure(cause.error)
    same = ", ".join(cause.same_maths)
    return cause.id, cause.status, cause.engine_does, cause.model_needs, parameters(cause), left, cause.fix, same


def _node_row(node: NodeResult) -> Iterable[object]:
    yield from (node.name, "" if node.engine_name == node.name else node.engine_name, node.status, node.format)
    yield f"{node.rows} × {node.columns}"
    for value in (node.error, node.noise, node.excess, node.l2, node.linf, node.min, node.max, node.mean):
        yield figure(value, 3)
    yield from (node.first_bad_position, node.first_bad_head, node.first_bad_channel)
