"""Allowed faults, baselines, history and provenance."""

import functools
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from markdown_it import MarkdownIt
from safetensors.numpy import load_file, save_file

import layerdiff
from engines.plain_engine import Engine, Rounding, thin, varied_calls
from engines.planted import FAULTS, ORCH_FAULTS
from layerdiff.analysis.allowing import allow
from layerdiff.analysis.record.baseline import with_baseline
from layerdiff.finding import Cause, Finding, Report
from layerdiff.report.files import read_report

LENGTHS = (20, 9, 1, 1, 1)


@pytest.fixture(scope="module")
def dump(tiny_model):
    def run(*faults, density="no_scores", lengths=LENGTHS, rounding=None, model="qwen2"):
        engine = Engine(tiny_model(model), rounding, [FAULTS[name] for name in faults])
        return thin(engine.run(varied_calls(512, lengths=lengths)), density)

    return run


@pytest.fixture(scope="module")
def checked(dump, tiny_model):
    @functools.cache
    def run(*faults, **options):
        return layerdiff.check(dump(*faults, **options), tiny_model(options.get("model", "qwen2")))

    return run


def changes(earlier, later):
    return sorted((each.state, each.id or "") for each in with_baseline(later, earlier, "earlier").baseline.changes)


def test_an_allowed_fault_stays_in_the_report(dump, tiny_model, cli, tmp_path):
    np.savez(tmp_path / "trace.npz", **dump("qkv_bias_not_loaded"))
    done = cli("check", tmp_path / "trace.npz", "-m", tiny_model("qwen2"), "--allow", "bias.missing")
    assert (done.status, done.out.split(" · ")[0]) == (0, "AGREES  1 allowed fault")
    assert "(allowed)" in done.out


@pytest.mark.parametrize("other", ["query_rows_permuted_alone", "rope_neighbours"])
def test_anything_else_still_fails(dump, tiny_model, other):
    report = layerdiff.check(dump("qkv_bias_not_loaded", other), tiny_model("qwen2"), allow="bias.missing")
    assert report.verdict == "diverges"


def test_unexplained_error_at_an_allowed_node_still_fails(dump, tiny_model):
    whole = dump("qkv_bias_not_loaded")
    trace = {name: whole[name] for name in ("tokens", "steps", "layers.0.attn_norm", "layers.0.v")}
    assert layerdiff.check(trace, tiny_model("qwen2"), allow="bias.missing").verdict == "agrees"
    trace["layers.0.v"] += np.random.default_rng(0).normal(0, 0.01, trace["layers.0.v"].shape).astype(np.float32)
    assert layerdiff.check(trace, tiny_model("qwen2"), allow="bias.missing").verdict == "diverges"


@pytest.mark.parametrize("change", [{"shape": "explains only a part"}, {"status": "tied"}, {"status": "partial"}])
def test_only_a_proven_and_whole_explanation_can_be_allowed(checked, change):
    report = checked("qkv_bias_not_loaded")
    (finding,) = report.findings
    if "status" in change:
        change = {"causes": [replace(finding.causes[0], **change)]}
    result = allow(replace(report, findings=[replace(finding, **change)]), ["bias.missing"], True)
    assert (result.verdict, "does not cover fault 1" in result.notes[0]) == ("diverges", True)


def test_allowing_does_not_excuse_a_crash(dump, tiny_model, tmp_path):
    np.savez(tmp_path / "trace.npz", **dump("qkv_bias_not_loaded"))
    script = "import os, shutil, sys; shutil.copy(sys.argv[1], os.environ['LAYERDIFF_TRACE'] + '.npz'); sys.exit(9)"
    command = [sys.executable, "-c", script, tmp_path / "trace.npz"]
    report = layerdiff.check(model=tiny_model("qwen2"), command=command, allow="bias.missing")
    assert (report.verdict, report.findings[0].allowed) == ("inconclusive", True)


def test_a_wrong_id_is_pointed_out(checked, tiny_model):
    report = checked("qkv_bias_not_loaded")
    assert "Did you mean bias.missing?" in allow(report, ["bias.mising"], True).notes[0]
    with pytest.raises(layerdiff.InputError, match="layerdiff faults"):
        layerdiff.check({}, tiny_model("qwen2"), allow=["bias"])


def test_each_fix_of_five_overlapping_faults_is_seen(checked):
    names = [fault.name for fault in ORCH_FAULTS]
    fixes = {
        "orch_zero_biases": "bias.missing",
        "orch_rope_neighbours": "rope_pairing.adjacent",
        "orch_down_weight_unset": "weight_source.zeros",
    }
    for name, fault_id in fixes.items():
        found = changes(checked(*names), checked(*(each for each in names if each != name)))
        assert [each for each in found if each[0] != "still there"] == [("fixed", fault_id)]


def test_one_of_two_faults_in_one_operation_can_be_fixed(checked):
    both = checked("qkv_bias_not_loaded", "orch_weights_read_in_out")
    assert changes(both, checked("qkv_bias_not_loaded")) == [
        ("fixed", "weight_layout.transposed"),
        ("still there", "bias.missing"),
    ]


@pytest.mark.parametrize(
    ("earlier", "later", "options"),
    [
        ("rope_neighbours", "rope_neighbours_in_layer_1", {}),
        ("rope_neighbours", "rope_neighbours", {"density": "layers"}),
        ("score_scale_7_percent", "score_scale_lacks_yarn_factor", {"density": "full"}),
    ],
)
def test_a_fault_is_recognised_at_other_nodes_and_with_other_numbers(checked, earlier, later, options):
    one, other = checked(earlier), checked(later, **options)
    assert [state for state, _ in changes(one, other) + changes(other, one)] == ["still there"] * 2


def test_the_same_cause_in_another_operation_is_another_fault(checked):
    assert changes(checked("score_scale_7_percent"), checked("embedding_times_root_width")) == [
        ("fixed", "scale.constant"),
        ("new", "scale.constant"),
    ]


def test_an_unexplained_fault_is_not_fixed_by_capturing_more(dump, checked, tiny_model):
    vague = layerdiff.check(dump("rope_neighbours", density="layers"), tiny_model("qwen2"), budget=0)
    assert not any(finding.proven for finding in vague.findings)
    assert changes(vague, checked("rope_neighbours")) == [("still there", "rope_pairing.adjacent")]
    assert changes(checked("rope_neighbours"), vague) == [("still there", "")]


@pytest.mark.parametrize(
    ("fault", "options", "reason"),
    [
        ("rope_neighbours", {"density": "layers"}, "not judged"),
        ("rope_neighbours", {"lengths": (1,)}, "past the end"),
        ("rope_neighbours", {"density": "cut"}, "fewer columns"),
        ("rope_neighbours", {"density": "last_token"}, "fewer rows"),
        ("rope_neighbours", {"model": "llama"}, "model was another"),
        ("bias_missing_in_decode", {"lengths": (40,)}, "no decode step"),
        ("epsilon_outside_the_root", {"rounding": Rounding("bfloat16")}, "would hide"),
    ],
)
def test_a_fault_that_could_not_show_is_not_called_fixed(checked, fault, options, reason):
    earlier = checked(fault)
    (change,) = with_baseline(checked(**options), earlier, "earlier").baseline.changes
    assert (change.state, reason in change.caveat) == ("not checked", True)
    assert [state for state, _ in changes(earlier, checked())] == ["fixed"]


def test_a_fault_outside_the_graph_is_fixed_only_if_its_check_ran():
    cause = Cause("tokens", "tokens.bos_missing", "reproduced")
    for source, check in (("engine", "tokens"), ("file", "conversion")):
        earlier = Report("diverges", "", [Finding("No BOS", source, causes=[cause])], compared=[check])
        assert changes(earlier, Report("agrees", "")) == [("not checked", cause.id)]
        assert changes(earlier, Report("agrees", "", compared=[check])) == [("fixed", cause.id)]


def test_a_report_can_be_its_own_next_baseline(dump, tiny_model, cli, tmp_path):
    arguments = ("check", tmp_path / "trace.npz", "-m", tiny_model("qwen2"), "--report", tmp_path / "last.json")
    assert cli(*arguments, "--baseline", tmp_path / "last.json").status == 2
    np.savez(tmp_path / "trace.npz", **dump("rope_neighbours", "kv_heads_tiled"))
    cli(*arguments)
    np.savez(tmp_path / "trace.npz", **dump("kv_heads_tiled", "qkv_bias_not_loaded"))
    done = cli(*arguments, "--baseline", tmp_path / "last.json", "--report", tmp_path / "last.md")
    assert (done.status, "1 fixed, 1 still there, 1 new\n" in done.out) == (1, True)
    assert [each.change for each in read_report(tmp_path / "last.json").findings] == ["new", "still there"]
    assert "**Fixed:** RoPE" in (tmp_path / "last.md").read_text()


def test_history(checked, cli, tmp_path):
    runs = {
        "c": checked("rope_neighbours", "kv_heads_tiled"),
        "b": checked(density="logits"),
        "a": checked("kv_heads_tiled"),
    }
    for index, (name, report) in enumerate(runs.items()):
        provenance = replace(report.provenance, time=f"2030-01-0{index + 1}T12:00:00+00:00", note=f"<b>{name}</b>\x1b")
        replace(report, provenance=provenance).save(tmp_path / f"{name}.json")
    paths = sorted(tmp_path.glob("*.json"))
    record = layerdiff.history(*paths)
    assert [[each.state for each in step.changes] for step in record.steps] == [
        ["new", "new"],
        ["not checked", "not checked"],
        ["fixed", "still there"],
    ]
    agreeing, *rejected = record.ruled_out
    assert ("q_rope" in agreeing.suspicion, " attn," in agreeing.suspicion, agreeing.run) == (True, False, 3)
    assert any("rope_frequency.base" in each.suspicion and each.run == 1 for each in rejected)
    assert any("past position 31" in each for each in record.untested)
    assert any("Whether this is fixed: RoPE" in each for each in layerdiff.history(*paths[1:]).untested)

    done = cli("history", *paths, "--report", tmp_path / "history.md")
    assert (done.status, "<b>a</b>" in done.out, "\x1b" in done.out) == (0, True, False)
    assert cli("history", *paths, "--markdown").out == (tmp_path / "history.md").read_text()
    page = MarkdownIt().render((tmp_path / "history.md").read_text())
    assert ("<h2>Ruled out</h2>" in page, "<b>" in page) == (True, False)


def test_one_token_rules_nothing_out(checked):
    assert layerdiff.history(checked("rope_neighbours", lengths=(1,))).ruled_out == []


def test_history_refuses_what_is_no_report(cli, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    for arguments in ([tmp_path / "other.json"], [tmp_path], [tmp_path / "other.json", "--report", "x.json"]):
        done = cli("history", *arguments)
        assert (done.status, done.err.count("\n")) == (2, 1)


def test_a_report_says_what_made_it(tiny_model, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", "-C", tmp_path / "engine", *identity, *arguments], text=True).strip()

    def provenance():
        command = ["check", "-m", folder, "--length", "8", "--note", "first try", "--report", "out.json", "--"]
        subprocess.run([sys.executable, "-m", "layerdiff", *command, sys.executable, script, folder], cwd=tmp_path)
        return json.loads((tmp_path / "out.json").read_text())["provenance"]

    folder, script = tiny_model("llama"), tmp_path / "engine" / "engine.py"
    script.parent.mkdir()
    script.write_text("from layerdiff.demo_engine import main\nmain()\n")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(*arguments)
    first = provenance()
    assert (first["engine_commit"], first["note"]) == (git("rev-parse", "HEAD"), "first try")
    assert first["command"].startswith("layerdiff check -m ")
    assert datetime.now(UTC) - datetime.fromisoformat(first["time"]) < timedelta(minutes=5)
    script.write_text(script.read_text() + "# changed\n")
    assert provenance()["engine_commit"] == f"{first['engine_commit']}-dirty"


def test_the_fingerprint_follows_the_weights_and_not_the_path(checked, dump, tiny_model, tmp_path):
    def fingerprint():
        return layerdiff.check(dump(density="logits"), copy, budget=0).provenance.model_fingerprint

    copy = shutil.copytree(tiny_model("qwen2"), tmp_path / "copy")
    assert fingerprint() == checked().provenance.model_fingerprint
    weights = load_file(copy / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 2}, copy / "model.safetensors")
    assert fingerprint() != checked().provenance.model_fingerprint
