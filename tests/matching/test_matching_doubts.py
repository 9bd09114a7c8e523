"""No doubtful pair is blamed on the engine, and no doubtful tensor passes."""

import numpy as np
import pytest

import layerdiff
from disguises import nodes_of, opaque
from engines.densities import role_of
from engines.plain_engine import thin
from engines.planted import FAULTS
from pairings import HEAD_SIZE, keep, left_out
from scoring import blamed, grade


def by_products(dump, layer):
    def of(role):
        return dump[f"layers.{layer}.{role}"]

    halves = of("q").reshape(20, 4, 2, -1)
    return {
        "silu": of("ffn_gate") / (1 + np.exp(-of("ffn_gate"))),
        "unit": of("attn_residual") / np.sqrt(np.mean(of("attn_residual") ** 2, axis=1, keepdims=True)),
        "unscaled": of("scores") * HEAD_SIZE**0.5,
        "half": halves[:, :, 0],
        "turned": np.concatenate([-halves[:, :, 1], halves[:, :, 0]], axis=2),
        "repeated": np.repeat(of("v").reshape(20, 2, -1), 2, axis=1),
        "copy": of("out").T.copy(),
    }


def with_extras(trace, dump, folder):
    angles = np.outer(np.arange(20), 1e6 ** -(np.arange(HEAD_SIZE) % 16 / 16)).astype(np.float32)
    weights = np.exp(dump["logits"])
    store = layerdiff.load_model(folder).store
    extras = {f"{name}{layer}": each for layer in range(4) for name, each in by_products(dump, layer).items()}
    extras |= {"cos": np.cos(angles), "sin": np.sin(angles), "mask": np.triu(np.full((20, 20), -np.inf), 1)}
    extras |= {"softmax": weights / weights.sum(axis=1, keepdims=True), "positions": np.arange(20)}
    extras |= {f"w{index}": store.read(name) for index, name in enumerate(store.tensors) if ".0." in name}
    return trace | extras


@pytest.mark.parametrize("rounding", ["float32", "bfloat16_per_operation"])
@pytest.mark.parametrize("density", ["full", "modules", "layers"])
def test_tensors_that_are_no_node_raise_no_alarm(folder, run, density, rounding):
    whole = run(rounding=rounding)
    dump = thin(whole, density)
    report = layerdiff.check(opaque(with_extras(dump, whole, folder), ordered=False)[0], folder)
    assert report.verdict == "agrees" and {node.name for node in report.nodes} >= set(nodes_of(dump)), str(report)
    assert {"it is a weight", "it is a mask", "it is a table of cosines or sines"} <= set(left_out(report).values())


def test_a_fault_among_tensors_that_are_no_node(folder, run):
    whole = run("output_weight_transposed")
    report = layerdiff.check(opaque(with_extras(thin(whole, "modules"), whole, folder), ordered=False)[0], folder)
    assert blamed(report) == {f"layers.{layer}.attn_out" for layer in range(4)}


@pytest.mark.parametrize("fault", ["up_weight_column_major_in_layer_2", "relu_in_layer_1"])
@pytest.mark.parametrize("ordered", [True, False])
def test_a_faulty_last_tensor_never_passes(folder, run, fault, ordered):
    """With nothing after it and no other layer to compare, it may as well be a by-product."""
    whole = run(fault)
    (faulty,) = FAULTS[fault].nodes(whole)
    dump = keep(whole, lambda name: name in ("embed", "layers.0.out", faulty))
    trace, truth = opaque(dump, ordered)
    report = layerdiff.check(trace, folder)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    ((label, _),) = left_out(report).items()
    assert truth[label] == faulty and label in report.gaps[0]
    assert blamed(layerdiff.check(trace, folder, names={label: faulty})) == {faulty}


def test_a_name_like_ours_confirms_a_resemblance(folder, run):
    dump = run("relu_in_layer_1")
    trace = keep(dump, lambda name: False) | {"h": dump["layers.0.out"], "Block1_Out": dump["layers.1.out"]}
    assert blamed(layerdiff.check(trace, folder)) == {"layers.1.out"}


def test_the_other_layers_place_a_faulty_last_tensor(folder, run):
    dump = keep(
        run("up_weight_column_major_in_layer_2"), lambda name: name.endswith(("0.ffn_up", "1.ffn_up", "2.ffn_up"))
    )
    report = layerdiff.check({name.replace("layers.", "b").replace("ffn_", ""): dump[name] for name in dump}, folder)
    assert blamed(report) == {"layers.2.ffn_up"}
    assert [each.basis for each in report.pairing] == ["values", "values", "pattern"]


def renamed(dump, **roles):
    return {name.removesuffix(role_of(name)) + roles.get(role_of(name), role_of(name)): dump[name] for name in dump}


def from_one(dump):
    return {f"layers.{int(name[7]) + 1}{name[8:]}" if "." in name else name: dump[name] for name in dump}


MISNAMINGS = {
    "attn_out": lambda dump: renamed(dump, attn="attn_out", attn_out="o_proj"),
    "swapped": lambda dump: renamed(dump, ffn_gate="ffn_up", ffn_up="ffn_gate"),
    "from_one": from_one,
    "some_from_one": lambda dump: from_one(keep(dump, lambda name: not name.startswith("layers.3"))),
    "outputs_from_one": lambda dump: from_one(thin(dump, "layers")),
}


@pytest.mark.parametrize("fault", [None, "rope_base_default"])
@pytest.mark.parametrize("misnaming", MISNAMINGS)
def test_a_familiar_name_with_another_meaning(folder, run, misnaming, fault):
    dump = run(*[fault] * bool(fault))
    trace = MISNAMINGS[misnaming](dump)
    report = layerdiff.check(trace, folder)
    assert all(np.array_equal(trace[node.engine_name], dump[node.name]) for node in report.nodes), str(report)
    assert len(report.nodes) == len(nodes_of(trace))
    assert any("another meaning" in note for note in report.notes)
    assert grade(report, {"rope_frequency"}) == "named" if fault else report.verdict == "agrees"


def test_a_familiar_name_for_what_is_no_node(folder, run):
    dump = run()
    trace = dump | {f"layers.{layer}.ffn_act": by_products(dump, layer)["silu"] for layer in range(4)}
    report = layerdiff.check(trace, folder)
    assert report.verdict == "agrees", str(report)
    assert list(left_out(report)) == [f"layers.{layer}.ffn_act" for layer in range(4)]


def test_a_skipped_operation_is_not_taken_for_another_name(folder, run):
    dump = thin(run("final_norm_skipped"), "layers")
    del dump["layers.3.out"]
    assert blamed(layerdiff.check(dump, folder)) == {"final_norm"}
    del dump["logits"]
    assert layerdiff.check(dump, folder).verdict == "inconclusive"
    assert layerdiff.check(dump, folder, names="final_norm=final_norm").verdict == "diverges"
