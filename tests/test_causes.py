"""Planted faults are found where they are, and named only when their numbers are reproduced."""

import random
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from engines.plain_engine import HEALTHY, Engine, thin, varied_calls
from engines.planted import FAULTS, ORCH_FAULTS, ORCH_FAULTS_WITH_DOWN_WEIGHT
from layerdiff import read_trace
from layerdiff.analysis.binding import bind
from layerdiff.analysis.causes.candidates import list_suspects
from layerdiff.analysis.causes.depth import layer_shares
from layerdiff.analysis.causes.suspect import DECODE, changes_of
from layerdiff.analysis.causes.trial import Deadline, Trial
from layerdiff.analysis.judge import Yardstick, compare, tally
from layerdiff.analysis.replay import Replay
from layerdiff.faults import definition
from layerdiff.faults.catalogue import list_faults
from layerdiff.faults.definition import Evidence, Site
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.models.model import load_model
from layerdiff.numerics.precision import Precision
from scoring import blamed, check, grade, kinds_of, model_file, reproduced, run_engine

MODELS = ("qwen3", "qwen2", "gpt2", "llama", "llama3", "mistral", "overflowing")

UNNAMED = {
    "cache_not_written_in_decode": "the slots hold leftovers, which nothing can reproduce",
    "last_value_row_not_written_in_layer_2": "the same",
    "value_cache_read_one_row_early": "the same",
    "left_padding_attended": "the padding's keys are not in the trace",
    "softmax_without_maximum": "its exponentials overflow at a threshold that the last bit decides",
}
"""Faults that are located but cannot be named. docs/accuracy.md lists the public reports among them."""


def planted(tiny_model, name, rounding="float32"):
    fault = FAULTS[name]
    folder, model = next(
        (each, file) for each in map(tiny_model, MODELS) if (file := model_file(fault, each, rounding))
    )
    return run_engine(folder, fault, rounding=rounding, model=model), model


@pytest.mark.parametrize("name", FAULTS)
def test_full_trace(tiny_model, name):
    dump, model = planted(tiny_model, name)
    report = check(dump, model)
    assert blamed(report), str(report)
    assert blamed(report) <= set(FAULTS[name].nodes(dump))
    assert grade(report, kinds_of(FAULTS[name])) == ("detected" if name in UNNAMED else "named"), str(report)


@pytest.mark.parametrize("density", ["layers", "logits", "last_logits", "last_token", "cut"])
@pytest.mark.parametrize(
    "name", ["rope_neighbours", "kv_heads_tiled", "qkv_bias_not_loaded", "position_zero_in_decode", "relu_in_layer_1"]
)
def test_sparse_traces(tiny_model, name, density):
    report = check(*planted(tiny_model, name), density)
    assert grade(report, kinds_of(FAULTS[name])) == "named", str(report)
    assert len(report.findings) == 1


@pytest.mark.parametrize(
    ("name", "density"),
    [
        ("all_layers_share_a_cache", "layers"),
        ("decode_position_seven_ahead", "layers"),
        ("decode_reads_cache_of_layer_0", "last_token"),
        ("diagonal_tiles_not_masked", "layers"),
        ("gated_product_clamped", "layers"),
        ("head_norms_skipped", "layers"),
        ("last_logits_unwritten", "logits"),
        ("layer_2_norms_before_pending_add", "logits"),
        ("rope_neighbours_in_layer_1", "cut"),
    ],
)
def test_named_with_no_solver_to_read_it_off(tiny_model, name, density):
    report = check(*planted(tiny_model, name), density)
    assert grade(report, kinds_of(FAULTS[name])) == "named", str(report)
    assert len(report.findings) == 1


def test_a_late_fault_behind_one_that_spoils_every_token(tiny_model):
    faults = [FAULTS[name] for name in ("sigmoid_for_silu", "positions_stop_at_47")]
    report = check(run_engine(tiny_model("llama"), *faults), tiny_model("llama"), "layers")
    assert {cause.id for cause in reproduced(report)} == {"activation.other", "position.limit"}


def test_one_number_is_not_fitted_call_by_call(tiny_model):
    dump = run_engine(tiny_model("llama"), calls=varied_calls(512, lengths=(20, 12)))
    trace = {name: dump[name] for name in ("tokens", "steps", "layers.1.ffn_act", "layers.1.ffn_out")}
    trace["layers.1.ffn_out"] *= np.where(trace["steps"], 0.83, 0.61).astype(np.float32)[:, None]
    report = check(trace, tiny_model("llama"))
    assert blamed(report) == {"layers.1.ffn_out"}
    assert len(reproduced(report)) == 0, str(report)


@pytest.mark.parametrize(("name", "layer"), [("relu_in_layer_1", 1), ("feed_forward_not_added_in_layer_2", 2)])
def test_the_logits_lean_towards_the_faulty_layer(tiny_model, name, layer):
    dump, folder = planted(tiny_model, name)
    model, rows = load_model(folder), np.arange(8)
    binding = bind(read_trace(thin(dump, "logits")), model)
    replay = Replay(model.graph, model.store, binding.run, binding.observed, Precision())
    trial = Trial(replay, "logits", rows, replay.region("logits"), Deadline.after(np.inf))
    assert next(iter(layer_shares(trial, (), [0, 1, 2, 3]))) == layer


def test_one_fault_in_every_layer_is_one_finding(tiny_model):
    (finding,) = check(*planted(tiny_model, "rope_neighbours")).findings
    assert finding.nodes == [f"layers.{layer}.{role}" for layer in range(4) for role in ("q_rope", "k_rope")]
    assert [cause.id for cause in finding.causes] == ["rope_pairing.adjacent"]
    assert finding.error > 1000 * finding.noise > finding.causes[0].error
    assert finding.impact.kl_divergence > 0.01
    assert finding.impact.top1_agreement < 1
    assert "rope_frequency.base" in finding.ruled_out


def test_seven_percent_in_bfloat16(tiny_model):
    for density in ("full", "no_scores"):
        (cause,) = reproduced(check(*planted(tiny_model, "score_scale_7_percent", "bfloat16_unfused"), density))
        assert cause.id == "scale.constant"
        assert cause.params["factor"] == pytest.approx(1.07, abs=0.005)


def test_fitted_numbers_are_the_usual_ones(tiny_model):
    (cause,) = reproduced(check(*planted(tiny_model, "epsilon_1e-6_for_1e-5")))
    assert cause.params["epsilon"] == 1e-6
    (cause,) = reproduced(check(*planted(tiny_model, "rope_base_default"), "logits"))
    assert cause.params["base"] == 10_000


def test_scope(tiny_model):
    (finding,) = check(*planted(tiny_model, "relu_in_layer_1")).findings
    assert finding.scope.layers == [1]
    (finding,) = check(*planted(tiny_model, "mask_missing_for_head_1")).findings
    assert finding.scope.heads == [1]
    (finding,) = check(*planted(tiny_model, "bias_missing_in_decode")).findings
    assert finding.scope.positions == list(range(56, 64))
    assert finding.scope.calls == list(range(2, 10))


def test_two_faults_in_one_operation(tiny_model):
    (finding,) = check(*planted(tiny_model, "query_read_in_out_and_bias_zeroed")).findings
    assert {(cause.id, cause.status) for cause in finding.causes} == {
        ("weight_layout.transposed", "reproduced"),
        ("bias.missing", "reproduced"),
    }


@pytest.mark.parametrize("density", ["full", "layers"])
def test_four_faults_at_once(tiny_model, density):
    faults = [FAULTS[name] for name in ("rope_base_default", "relu_in_layer_1", "kv_heads_tiled", "final_norm_skipped")]
    dump = run_engine(tiny_model("qwen2"), *faults)
    report = check(dump, tiny_model("qwen2"), density)
    assert {cause.kind for cause in reproduced(report)} == {fault.kind for fault in faults}
    assert len(report.findings) == 4
    if density == "full":
        assert blamed(report) == {name for fault in faults for name in fault.nodes(dump)}


@pytest.mark.parametrize("rounding", ["float32", "float16_per_operation"])
def test_the_five_faults_of_one_engine(tiny_model, rounding):
    folder = tiny_model("qwen2")
    shared = {"bias.missing", "rope_pairing.adjacent", "weight_layout.transposed"}
    found = {cause.id for cause in reproduced(check(run_engine(folder, *ORCH_FAULTS, rounding=rounding), folder))}
    assert shared | {"weight_source.zeros"} <= found <= shared | {"weight_source.zeros", "weight_layout.width"}
    dump = run_engine(folder, *ORCH_FAULTS_WITH_DOWN_WEIGHT, rounding=rounding)
    assert {cause.id for cause in reproduced(check(dump, folder))} == shared | {"weight_layout.width"}


def test_a_fault_in_the_projections_does_not_hide_their_layout(tiny_model):
    folder, fault = tiny_model("llama"), FAULTS["nibbles_as_neighbours"]
    file = model_file(fault, folder)  # the file has Q and K in one layout, and the engine works in the other
    report = check(run_engine(folder, fault, model=file), file)
    assert [[cause.id for cause in finding.causes] for finding in report.findings] == [["dequantization.order"]]


def test_a_tie_says_what_to_capture(tiny_model):
    dump, model = planted(tiny_model, "gate_and_up_swapped")
    (finding,) = check(dump, model, "layers").findings
    assert {(cause.kind, cause.status) for cause in finding.causes} == {("wiring", "tied"), ("weight_source", "tied")}
    assert "ffn_gate" in finding.next_step or "ffn_up" in finding.next_step


def test_a_fault_beside_hidden_rounding(tiny_model):
    report = check(*planted(tiny_model, "rope_base_default", "float32_float16_cache"), "layers")
    assert [cause.id for cause in reproduced(report)] == ["rope_frequency.base"]
    assert len(report.findings) == 1


def test_a_slight_shrinking_is_not_taken_for_truncation(tiny_model):
    dump = run_engine(tiny_model("qwen2"))
    trace = {name: dump[name] for name in ("tokens", "steps", "layers.1.ffn_norm")}
    report = check(trace | {"layers.1.ffn_up": dump["layers.1.ffn_up"] * np.float32(0.9993)}, tiny_model("qwen2"))
    assert blamed(report) == {"layers.1.ffn_up"}


def test_cutting_to_bfloat16_is_not_taken_for_a_scale(tiny_model):
    class Cutting(Engine):
        def store(self, values):
            return (np.asarray(values, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)

    folder = tiny_model("qwen2")
    report = check(Cutting(folder, HEALTHY["bfloat16_unfused"]).run(varied_calls(512)), folder, "layers")
    assert {cause.id for cause in reproduced(report)} == {"precision.truncated"}, str(report)


def test_zeros_at_the_end_of_the_model_name_no_cause(tiny_model):
    dump = run_engine(tiny_model("llama"))
    (finding,) = check(dump | {"logits": 0 * dump["logits"]}, tiny_model("llama"), "logits").findings
    assert (finding.causes, finding.shape) == ([], "zeros; at every position")


def test_the_other_layout_of_q_and_k_is_no_fault_beside_one_in_their_weights(tiny_model):
    folder, fault = tiny_model("mistral"), FAULTS["block_scale_sign_lost"]
    file = model_file(fault, folder)
    (finding,) = check(run_engine(folder, fault, model=file), file).findings
    assert [cause.id for cause in finding.causes] == ["dequantization.scale"]


def test_an_unknown_fault_is_described_and_not_named(tiny_model):
    dump = run_engine(tiny_model("qwen2"))
    trace = {name: dump[name] for name in ("tokens", "steps", "layers.0.q", "layers.0.q_rope")}
    head = trace["layers.0.q_rope"].shape[1] // dump["layers.0.probs"].shape[0]
    trace["layers.0.q_rope"][20:, head : 2 * head] += np.random.default_rng(0).normal(size=(44, head))
    (finding,) = check(trace, tiny_model("qwen2")).findings
    assert finding.causes == []
    assert "from position 20 on" in finding.shape
    assert "in head 1" in finding.shape


@pytest.mark.parametrize("name", ["rope_base_default", "gelu_for_silu", "norm_weight_plus_one", "kv_heads_tiled"])
def test_no_other_cause_steps_in_when_the_true_one_is_unknown(tiny_model, name):
    others = {fault.id: fault for fault in list_faults() if fault.kind != FAULTS[name].kind}
    with mock.patch.dict(definition.REGISTRY, others, clear=True):  # it restores the order too, which breaks ties
        report = check(*planted(tiny_model, name, "bfloat16_per_operation"), "layers")
    assert grade(report, set()) == "detected", str(report)


def test_position_zero_clears_nothing_about_rope(tiny_model):
    folder = tiny_model("qwen2")
    report = check(run_engine(folder, FAULTS["rope_neighbours"], calls=[[7]]), folder)
    assert report.verdict == "agrees"
    assert any("RoPE" in gap for gap in report.gaps)
    (finding,) = check(run_engine(folder, FAULTS["norm_weight_plus_one"], calls=[[7]]), folder, "layers").findings
    assert "rope_pairing.adjacent" in finding.untestable
    assert not any(each.startswith("rope") for each in finding.ruled_out)


def test_a_spent_budget_is_reported(tiny_model):
    report = check(*planted(tiny_model, "rope_neighbours"), budget=0)
    assert report.verdict == "diverges"
    assert not reproduced(report)
    assert any("budget" in note for note in report.notes)


def test_the_fault_in_the_docs_can_be_added(tiny_model, monkeypatch, tmp_path):
    dump = run_engine(tiny_model("qwen2"))
    trace = {name: dump[name] for name in ("tokens", "layers.0.ffn_gate", "layers.0.ffn_up", "layers.0.ffn_act")}
    trace["layers.0.ffn_act"][np.abs(trace["layers.0.ffn_act"]) < 0.1] = 0
    assert not reproduced(check(trace | {"steps": dump["steps"]}, tiny_model("qwen2")))

    page = (Path(__file__).parents[1] / "docs" / "faults.md").read_text()
    (tmp_path / "mine.py").write_text(page.split("```python")[1].split("```")[0])
    monkeypatch.setitem(definition.REGISTRY, "kernel.flushed", None)  # so that it is removed afterwards
    report = check(trace | {"steps": dump["steps"]}, tiny_model("qwen2"), faults=[tmp_path / "mine.py"])
    assert [(cause.id, cause.params) for cause in reproduced(report)] == [("kernel.flushed", {"limit": 0.1})]


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "gemma2", "phi3_long", "mixtral"])
def test_any_two_faults_can_be_stacked_on_one_node(tiny_model, name):
    model, run = load_model(tiny_model(name)), Run.from_calls([list(range(19)), [3, 4, 5], [6], [7]])
    graph, generator = model.graph, random.Random(0)
    nodes = [node for node in graph if node.layer in (1, None)]
    unused = np.zeros((0, 0))

    def value(name):
        return np.ones((len(run), graph[name].width), np.float32)

    elsewhere = Evidence(graph["layers.0.out"], run.positions, unused, unused, unused, unused, value, None)
    site = Site(nodes[0], nodes[0].operation, graph, model.store, run, [16], 0.01, elsewhere)
    suspects = list_suspects(site, nodes, graph)
    for role in {node.role for node in nodes}:
        fitting = [each for each in suspects if role in each.edits]
        states = [
            [replace(each, rows=generator.choice([None, DECODE])) for each in generator.sample(fitting, 2)]
            for _ in range(150)
        ]
        variants = [changes_of(state, graph, {node.name for node in nodes}) for state in states]
        ((_, logits),) = Evaluator(graph, model.store, run).variants({"logits": np.array([20, 22])}, variants)
        assert logits.shape == (150, 2, model.vocabulary)


def test_faint_rows_far_from_a_clear_fault_do_not_move_its_onset():
    ratios = np.ones(48, np.float32)
    ratios[[5, 6, 14, 39]], ratios[40:] = 3, 500
    errors = ratios[:, None] * np.resize(np.float32([1, -1]), (48, 16))
    ones = np.ones((48, 16), np.float32)
    result = compare(tally(errors, Yardstick(0 * ones, ones, ones[:, 0], ones[:, 0])))
    assert np.flatnonzero(result.bad_rows).tolist() == list(range(39, 48))


def test_a_factor_that_fits_one_token_yields_to_a_fault_that_other_layers_confirm(tiny_model):
    folder, fault = tiny_model("qwen2"), FAULTS["norm_reduces_first_warp_only"]
    report = check(run_engine(folder, fault, calls=varied_calls(400, 179, [1])), folder, "last_token")
    assert [cause.id for cause in reproduced(report)] == ["kernel.missing_terms"]


def test_one_row_of_a_norm_confirms_no_odd_epsilon(tiny_model):
    folder, calls = tiny_model("gpt2"), varied_calls(400, 1148, [3, 1])
    dump = run_engine(folder, FAULTS["norm_over_whole_call"], rounding="float16_per_operation", calls=calls)
    report = check(dump, folder, "last_token")
    assert report.verdict == "diverges" and not reproduced(report)


def test_a_prefill_shorter_than_a_tile_is_unwritten_and_no_weight_is_blamed(tiny_model):
    folder = tiny_model("qwen3")
    report = check(run_engine(folder, FAULTS["up_tail_rows_unwritten"], calls=varied_calls(400, 0, [5, 1, 1])), folder)
    assert [cause.id for cause in reproduced(report)] == ["kernel.unwritten"]
