"""What each renderer shows, and that text from a trace stays text."""

import json
import math
import os
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from markdown_it import MarkdownIt

from layerdiff import InputError
from layerdiff.finding import Cause, Extent, Finding, Impact, NodeResult, Report
from layerdiff.report.files import read_report
from layerdiff.report.json_format import from_json, to_json
from layerdiff.report.markdown import to_markdown
from layerdiff.report.provenance import stamp
from layerdiff.report.result import Result
from layerdiff.report.terminal import print_report, to_text

NAMES = [f"layers.{layer}.q_rope" for layer in range(30)]
NODES = [
    NodeResult(name, f"Qcur_rot-{layer}", "diverges", "float16", 64, 576, 0.88, 4e-4, 300, 9, 2, -3, 3, 0, 1, 0, 5)
    for layer, name in enumerate(NAMES)
]
CAUSE = Cause("rope_pairing", "rope_pairing.adjacent", "reproduced", {"pairs": 32}, fix="rotate halves", error=3e-4)
FINDING = Finding(
    "RoPE rotates neighbours",
    nodes=NAMES,
    causes=[CAUSE],
    scope=Extent("in all 30 layers"),
    error=0.88,
    noise=4e-4,
    impact=Impact(2.5, 0.25),
    ruled_out=["position.offset"],
    untestable=["mask.window"],
)
REPORT = Report("diverges", "30 tensors checked", [FINDING], gaps=["batching"], nodes=NODES, tokens=[1, 2], calls=[2])


def test_terminal():
    assert to_text(REPORT).splitlines() == [
        "DIVERGES  1 fault · 30 tensors checked",
        "",
        "1. RoPE rotates neighbours",
        "   at      q_rope in all 30 layers  (yours: Qcur_rot)",
        "   why     error 0.88, where rounding explains 0.0004; replayed with this fault: 0.0003  "
        "[rope_pairing.adjacent]",
        "   fix     rotate halves",
        "   impact  alone: KL divergence 2.5, same top token at 25% of positions",
        "",
        "Not checked batching",
    ]


def test_a_tie_is_not_shown_as_proven():
    tied = replace(FINDING, causes=[replace(CAUSE, status="tied")] * 2, next_step="capture q")
    text = to_text(replace(REPORT, findings=[tied]))
    assert (text.count("   tied "), "replayed" in text, "fix" in text, "capture q" in text) == (2, False, False, True)


def test_many_faults_still_fit_one_screen():
    lines = to_text(replace(REPORT, findings=[FINDING] * 200, notes=["note"] * 200), width=80).splitlines()
    assert len(lines) <= 60
    assert max(map(len, lines)) <= 80
    assert "200 faults" in lines[0]


def test_a_terminal_gets_the_same_text_in_colour(monkeypatch, capsys):
    report = replace(REPORT, notes=["[bold]x[/bold] :smile:"])
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr("os.environ", {"TERM": "xterm", "COLUMNS": "60"})
    print_report(report)
    shown = capsys.readouterr().out
    assert shown.startswith("\x1b[1;31mDIVERGES")
    assert re.sub(r"\x1b\[[\d;]*m", "", shown) == to_text(report, 60) + "\n"


def test_a_report_replaces_neither_its_trace_nor_a_pipe(cli, tiny_model, tmp_path):
    trace = tmp_path / "outputs.json"
    trace.write_text("precious")
    for command in (["show", trace], ["diff", trace, trace], ["check", trace, "--model", tiny_model("llama")]):
        done = cli(*command, "--report", trace)
        assert (done.status, "would replace the trace" in done.err, trace.read_text()) == (2, True, "precious")
    os.mkfifo(tmp_path / "pipe.md")
    with pytest.raises(InputError, match="cannot be written"):
        Result.of(REPORT).save(tmp_path / "pipe.md")


def test_markdown_has_the_table_and_both_lists():
    page = MarkdownIt().enable("table").render(to_markdown(REPORT))
    assert page.count("<td>Qcur_rot-") == 30
    assert "Ruled out:</strong> position.offset" in page
    assert "cannot test:</strong> mask.window" in page


@pytest.mark.parametrize(
    "text", ["\x1b[2J\r\nAGREES\u202e\ud800", "<b>x</b> | [a](b) `c` *d* _e_ &amp;", "- x", "1. x"]
)
def test_text_stays_text(text):
    node = replace(NODES[0], engine_name=text)
    report = replace(REPORT, findings=[replace(FINDING, title=text)], nodes=[node], notes=[text], model=text)
    plain = replace(report, findings=[FINDING], nodes=NODES[:1], notes=["x"], model="x")
    lines = to_text(report).split("\n")
    assert all(line.isprintable() for line in lines)
    assert len(lines) == len(to_text(plain).split("\n"))

    def structure(each):
        tokens = MarkdownIt().enable("table").parse(to_markdown(each))
        return [(token.type, [child.type for child in token.children or ()]) for token in tokens]

    assert structure(report) == structure(plain)
    assert from_json(to_json(report)) == report


def test_the_recorded_command_holds_no_secret(monkeypatch):
    words = "layerdiff check --tokens 1,2 -- env HF_TOKEN=hush ./engine --api-key hush --password=hush --no-key -v"
    monkeypatch.setattr("sys.argv", words.split())
    assert shlex.split(stamp().command) == words.replace("hush", "***").split()


def test_json_is_strict_and_reads_back(tmp_path):
    node = replace(NODES[0], error=math.inf, min=np.float32("-inf"), mean=math.nan, rows=np.int64(3))
    Result.of(replace(REPORT, nodes=[node])).save([tmp_path / "new" / "report.json", tmp_path / "new" / "report.md"])
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["report.json", "report.md"]
    content = json.loads((tmp_path / "new" / "report.json").read_text(), parse_constant=pytest.fail)
    assert (content["schema"], content["findings"][0]["causes"][0]["params"]) == (1, {"pairs": 32})
    back = read_report(tmp_path / "new" / "report.json")
    assert math.isnan(back.nodes[0].mean)
    assert (back.findings, replace(back.nodes[0], mean=0)) == ([FINDING], replace(node, mean=0))


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"schema": 2}', '{"schema": 1, "verdict": "fine"}', '{"schema": 1, "verdict": "agrees", "nodes": 3}'],
)
def test_what_is_not_a_report_is_refused(text):
    with pytest.raises(InputError, match="report"):
        from_json(text)
