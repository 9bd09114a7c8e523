"""Logs of print statements: as libraries print arrays, among other output, and with lines broken up."""

from textwrap import indent

import numpy as np
import pytest
import torch

import layerdiff
from engines.plain_engine import varied_calls
from engines.planted import FAULTS
from scoring import run_engine

CALLS = varied_calls(512, lengths=(12, 1, 1))
NODES = ("embed", "layers.0.attn_norm", "layers.0.q", "layers.0.q_rope", "layers.0.attn", "layers.0.out")


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def dumps(folder):
    faulty = run_engine(folder, FAULTS["gelu_for_silu"], calls=CALLS)
    return {"agrees": run_engine(folder, calls=CALLS), "diverges": faulty}


@pytest.fixture
def check(folder, tmp_path):
    def checked(lines, calls=CALLS):
        (tmp_path / "log").write_text("\n".join(lines) + "\n")
        return layerdiff.check(tmp_path / "log", folder, tokens=calls, budget=0)

    return checked


def fixed(values):
    return " ".join(f"{value:.4f}" for value in values)


def token_by_token(dump):
    return [f"{name}[0..9]: {fixed(dump[name][row, :10])}" for row in range(14) for name in NODES]


STYLES = {
    "torch": lambda name, rows: f"{name}: {torch.tensor(rows)[None]}",
    "torch, wrapped": lambda name, rows: f"{name} {torch.tensor(rows)[-1, :20]}",
    "torch, a slice": lambda name, rows: f"{name}[0, -1, :8] = {torch.tensor(rows, requires_grad=True)[-1, :8]!r}",
    "numpy, below its label": lambda name, rows: f"{name}:\n{rows}",
    "numpy's repr": lambda name, rows: f"{name} {rows.shape} {rows[:, :6]!r}",
    "fields": lambda name, rows: f"{name}: shape=[{len(rows)}, 64] dtype=f32 first8=[{fixed(rows[-1, :8])}]",
    "a prefix on each line": lambda name, rows: indent(f"{name}: {torch.tensor(rows)[None]}", "engine-1  | "),
    "columns": lambda name, rows: f"{name.replace('layers.0.', 'L00 | '):20} | {fixed(rows[-1, :8])}",
    "decimal commas": lambda name, rows: f"{name}[0..7]: {fixed(rows[-1, :8]).replace('.', ',')}",
    "no separator": lambda name, rows: f"{name} {fixed(rows[-1, :8])}",
}


@pytest.mark.parametrize("style", STYLES)
def test_arrays_as_they_are_printed(style, dumps, check, tmp_path):
    for verdict, dump in dumps.items():
        report = check(STYLES[style](name, dump[name][dump["steps"] == call]) for call in range(3) for name in NODES)
        assert (report.verdict, [node.name for node in report.nodes]) == (verdict, list(NODES)), report
        assert [finding.nodes for finding in report.findings] == [["layers.0.out"]] * (verdict == "diverges")
        assert layerdiff.diff(tmp_path / "log", dumps["agrees"]).verdict == verdict


def test_heads_are_not_taken_for_tokens(dumps, check):
    queries = dumps["agrees"]["layers.0.q"][:12].reshape(12, -1, 32)
    for array in (queries, queries.swapaxes(0, 1)):
        assert check([f"layers.0.q: {torch.tensor(array)[None]}"]).verdict == "agrees"


@pytest.mark.parametrize("values", ["nan nan nan nan", "0 0 0 0 0 0"])
def test_a_row_with_no_decimals_is_not_passed_over(values, dumps, check):
    lines = [f"layers.0.q: {fixed(dumps['agrees']['layers.0.q'][0, :6])}", f"layers.0.out: {values}"]
    assert check(lines).verdict == "diverges"


def test_output_that_lands_inside_a_line_raises_no_alarm(dumps, check):
    lines = token_by_token(dumps["agrees"])
    for at in range(1, len(lines[8]), 4):
        broken = f"{lines[8][:at]}2025-10-07 12:00:01 loaded 3 tensors\n{lines[8][at:]}"
        report = check([*lines[:8], broken, *lines[9:]])
        assert report.verdict == "agrees", (broken, report)


def test_other_rows_of_numbers_are_not_taken_for_tensors(dumps, check):
    chatter = ["load average: 1.62, 1.37, 1.94", "top probabilities: [0.41, 0.2, 0.1, 0.05, 0.01]"]
    chatter += [f"layers.0.out, last 10: {fixed(np.linspace(-1, 1, 10))}"]
    for verdict, dump in dumps.items():
        report = check([*chatter, *token_by_token(dump), *chatter])
        assert (report.verdict, len(report.nodes)) == (verdict, len(NODES)) and "load average" in report.notes[0]


def test_a_log_that_goes_on_past_the_prompt_is_checked_on_all_of_it(dumps, check):
    lines = token_by_token(dumps["agrees"])
    assert {node.rows for node in check(lines, CALLS[:1]).nodes} == {12}
    by_call = [line for row in (0, 12, 13) for line in lines[row * len(NODES) :][: len(NODES)]]
    report = check(by_call, CALLS[:1])
    assert report.verdict == "agrees" and {node.rows for node in report.nodes} == {1}


def test_layers_counted_from_one(dumps, check):
    for verdict, dump in dumps.items():
        report = check(f"After layer {layer + 1}: {fixed(dump[f'layers.{layer}.out'][11, :8])}" for layer in range(4))
        assert (report.verdict, report.nodes[0].name) == (verdict, "layers.0.out"), report


def test_a_few_values_under_one_label_are_not_paired_by_luck(dumps, check):
    lines = (f"hidden: {fixed(dumps['diverges'][f'layers.{layer}.out'][2, :5])}" for layer in range(4))
    assert [finding.nodes for finding in check(lines, [CALLS[0][:3]]).findings] == [["layers.0.out"]]


def test_two_rows_of_another_prompt(dumps, check):
    lines = token_by_token(dumps["agrees"])[: 2 * len(NODES)]
    others = [[(token + 201) % 512 for token in CALLS[0]]]
    assert [finding.causes[0].id for finding in check(lines, others).findings] == ["capture.other_prompt"]


def test_a_broken_logger_is_reported_without_the_tokens(check):
    rows = np.random.default_rng(0).normal(size=(2, 16))
    lines = [f"layers.{layer}.out: {fixed(rows[layer % 2])}" for layer in range(4)]
    assert [finding.causes[0].id for finding in check(lines, None).findings] == ["capture.aliased"]
    with pytest.raises(layerdiff.InputError, match="which tokens"):
        check(lines[:2], None)
