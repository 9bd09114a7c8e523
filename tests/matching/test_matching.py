"""Tensors find their nodes under any names, in any graph and past a fault."""

import json
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import layerdiff
from disguises import nodes_of, opaque, with_shuffled_axes
from engines import other_architectures as others
from engines.plain_engine import CONVENTIONS, DENSITIES, thin
from engines.planted import FAULTS
from pairings import CALLS, HEAD_SIZE, assert_all_paired, fused, pairs
from porting import traced
from scoring import blamed, model_file, run_engine


@pytest.mark.parametrize("density", DENSITIES)
@pytest.mark.parametrize("name, rounding", [("gpt2", "float32_float16_cache"), ("qwen3", "bfloat16_fused")])
def test_a_healthy_engine_without_names_or_order(tiny_model, name, rounding, density):
    dump = thin(run_engine(tiny_model(name), rounding=rounding, calls=CALLS), density)
    trace, truth = opaque(with_shuffled_axes(dump, HEAD_SIZE * (1 + (name == "qwen3"))), ordered=False)
    report = layerdiff.check(trace, tiny_model(name))
    assert report.verdict == "agrees", str(report)
    assert_all_paired(report, truth, dump)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_different_but_right(folder, run, convention):
    dump = run(conventions=CONVENTIONS[convention])
    report = layerdiff.check(opaque(dump, ordered=False)[0], folder)
    assert report.verdict == "agrees", str(report)
    assert len(report.nodes) == len(nodes_of(dump)) or "scale" in convention


@pytest.mark.parametrize(
    "fault, density, ordered",
    [
        ("output_weight_transposed", "full", False),
        ("gate_and_up_interleaved", "full", False),
        ("layer_3_has_matrices_of_layer_0", "full", True),
        ("key_and_value_weights_swapped", "full", False),
        ("gate_and_up_swapped", "full", True),
        ("activation_on_up", "full", True),
        ("rope_base_default", "no_scores", False),
        ("up_weight_column_major_in_layer_2", "modules", False),
        ("feed_forward_not_added_in_layer_2", "layers", True),
        ("squared_relu", "layers", True),
        ("rope_base_default", "layers", False),
        ("relu_in_layer_1", "cut", False),
        ("gelu_for_silu", "last_token", True),
        ("head_tied_to_embedding", "logits", False),
    ],
)
def test_pairing_goes_on_past_a_fault(folder, run, fault, density, ordered):
    dump = thin(run(fault), density)
    trace, truth = opaque(with_shuffled_axes(dump, HEAD_SIZE), ordered)
    report = layerdiff.check(trace, folder)
    assert_all_paired(report, truth, dump)
    assert FAULTS[fault].kind in {cause.kind for each in report.findings for cause in each.causes}, str(report)
    assert density not in ("full", "no_scores") or blamed(report) <= set(FAULTS[fault].nodes(dump))


def assert_same_without_names(trace, model, verdict):
    labels = {name: f"t{index}" for index, name in enumerate(dict.fromkeys(each.name for each in trace.records))}
    hidden = replace(trace, records=[replace(each, name=labels[each.name]) for each in trace.records], metadata={})
    named, report = (layerdiff.check(each, model, budget=0) for each in (trace, hidden))
    assert (report.verdict, blamed(report)) == (verdict, blamed(named)), str(report)
    assert {node.name for node in named.nodes} <= {node.name for node in report.nodes}


@pytest.mark.parametrize("name", ["mixtral", "gemma2"])
def test_other_graphs(tiny_model, name):
    assert_same_without_names(traced(tiny_model(name)), tiny_model(name), "agrees")


@pytest.mark.parametrize(
    "name, path",
    [
        ("gpt_neox", "gpt_neox.layers.1.attention.dense.weight"),
        ("deepseek_v3", "model.layers.2.self_attn.o_proj.weight"),
        ("mamba", None),
    ],
)
def test_graphs_traced_from_transformers(other_model, tmp_path, name, path):
    network = others.load(other_model(name))
    if path:
        others.plant(network, path, "transposed")
    with layerdiff.capture_model(network, tmp_path / "trace"):
        others.generate(network)
    model = layerdiff.load_model(other_model(name))
    assert_same_without_names(layerdiff.read_trace(tmp_path / "trace"), model, "diverges" if path else "agrees")


def test_the_pairing_is_shown_saved_and_taken_back(cli, folder, run, tmp_path):
    dump = fused(thin(run(), "modules"), "qkv", lambda parts: np.hstack(parts).T.copy())
    trace = {name.replace("layers.", 'b"\x7f'): values for name, values in dump.items()} | {"junk": np.ones((3, 3))}
    save_file(trace, tmp_path / "trace.safetensors")
    common = "check", tmp_path / "trace.safetensors", "--model", folder
    reports = [each for suffix in ("json", "md", "html") for each in ("--report", tmp_path / f"report.{suffix}")]
    done = cli(*common, "--save-names", tmp_path / "names.toml", *reports)
    assert done.status == 0 and "Paired without names" in done.out and "junk" in done.out
    assert all("64 of 256 columns from 192" in path.read_text() for path in tmp_path.glob("report.*"))
    assert {"label": "fused2", "node": "layers.2.k"}.items() <= next(
        each for each in json.loads((tmp_path / "report.json").read_text())["pairing"] if each["node"] == "layers.2.k"
    ).items()

    text = (tmp_path / "names.toml").read_text()
    assert tomllib.loads(text)["fused0"] == "layers.0.q + layers.0.k + layers.0.v"
    again = layerdiff.check(common[1], folder, names=tmp_path / "names.toml")
    assert again.verdict == "agrees" and {each.basis for each in again.pairing if each.node} == {"name", "given"}
    (tmp_path / "names.toml").write_text(
        text.replace('"layers.1.out"', '"layers.1.attn_residual"').replace("# junk", "junk")
    )
    done = cli(*common, "--names", tmp_path / "names.toml")
    assert done.status == 1 and "as --names asks: junk" in done.out
    assert cli(*common, "--save-names", tmp_path / "names.json").status == 2


def test_tensors_are_paired_again_once_a_fault_in_every_product_is_known(tiny_model):
    folder, fault = tiny_model("llama3"), FAULTS["nibbles_read_as_twos_complement"]
    file = model_file(fault, folder)
    trace, names = opaque(run_engine(folder, fault, model=file))
    report = layerdiff.check(trace, file)
    assert [[cause.id for cause in finding.causes] for finding in report.findings] == [["dequantization.sign"]]
    assert pairs(report).items() <= names.items()
