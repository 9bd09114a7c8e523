"""Tensors find their nodes under any names and in any layout, and no doubtful pair is blamed on the engine."""

import json
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import layerdiff
from disguises import INPUTS, nodes_of, opaque, with_shuffled_axes
from engines import other_architectures as others
from engines.densities import role_of
from engines.plain_engine import CONVENTIONS, DENSITIES, thin, varied_calls
from engines.planted import FAULTS
from porting import traced
from scoring import blamed, grade, model_file, run_engine

CALLS = varied_calls(512, lengths=(13, 5, 1, 1))
HEAD_SIZE = 32


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen2")


@pytest.fixture
def run(folder):
    return lambda *faults, **options: run_engine(folder, *map(FAULTS.get, faults), **{"calls": CALLS} | options)


def pairs(report):
    return {each.label: each.node for each in report.pairing if each.node}


def left_out(report):
    return {each.label: each.reason for each in report.pairing if not each.node}


def keep(dump, wanted):
    return {name: values for name, values in dump.items() if name in INPUTS or wanted(name)}


def assert_all_paired(report, truth, dump):
    """A cache holds the same values as the node before it, so either pairing of the two is right."""
    assert pairs(report).keys() == truth.keys(), str(report)
    found = {truth[label]: node for label, node in pairs(report).items()}
    assert not {name: node for name, node in found.items() if not np.array_equal(dump[name], dump[node])}


def assert_agrees(report, dump):
    assert report.verdict == "agrees", str(report)
    assert [node.name for node in report.nodes] == nodes_of(dump), str(report)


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


@pytest.mark.parametrize("length", [1, 2, 4, 128, 200])
def test_any_length(folder, run, tmp_path, monkeypatch, length):
    """4 is the number of heads, 128 the width, and 200 more than matching looks at."""
    monkeypatch.setattr("layerdiff.analysis.matching.layouts._LARGE", 0)
    dump = thin(run(calls=varied_calls(512, lengths=(length,))), "full" if 1 < length < 100 else "modules")
    dump["logits"] = dump["logits"][-1]
    np.savez(tmp_path / "trace.npz", **opaque(with_shuffled_axes(dump, HEAD_SIZE), ordered=False)[0])
    assert_agrees(layerdiff.check(tmp_path / "trace.npz", folder), dump)


def test_our_names_with_other_axes_among_unknown_ones(folder, run):
    dump = run("relu_in_layer_1")
    trace = {name.replace("ffn", "mlp"): values for name, values in with_shuffled_axes(dump, HEAD_SIZE, 3).items()}
    report = layerdiff.check(trace, folder)
    assert [node.name for node in report.nodes] == nodes_of(dump)
    assert blamed(report) == {"layers.1.ffn_act"}
    assert {each.basis for each in report.pairing if "attn" in each.label} == {"name"}


def fused(dump, roles, join):
    trace = keep(dump, lambda name: role_of(name) not in roles)
    return trace | {f"fused{layer}": join([dump[f"layers.{layer}.{role}"] for role in roles]) for layer in range(4)}


@pytest.mark.parametrize(
    "roles, join",
    [
        ("qkv", np.hstack),
        ("kvq", np.hstack),
        ("qkv", lambda parts: np.concatenate([each.reshape(20, 2, -1) for each in parts], axis=2)),
        (("ffn_up", "ffn_gate"), np.stack),
        (("ffn_gate", "ffn_up"), lambda parts: np.stack(parts, axis=2).reshape(20, -1)),
    ],
)
def test_fused_tensors(folder, run, roles, join):
    dump = thin(run(), "modules")
    assert_agrees(layerdiff.check(fused(dump, roles, join), folder), dump)


def test_a_fault_in_one_part_of_a_fused_tensor(folder, run):
    report = layerdiff.check(fused(thin(run("value_rows_permuted_like_keys"), "modules"), "qkv", np.hstack), folder)
    assert blamed(report) == {f"layers.{layer}.v" for layer in range(4)}


def test_padding(folder, run):
    def padded(name, values):
        if role_of(name) in ("scores", "probs"):
            return np.pad(values, ((0, 0), (0, 0), (0, 12)))
        if role_of(name).endswith("_cache"):
            return np.pad(values.reshape(20, 2, -1).swapaxes(0, 1), ((0, 0), (0, 80), (0, 0)), constant_values=np.nan)
        if role_of(name) == "q":
            return np.pad(values.reshape(20, 4, -1), ((0, 0), (0, 0), (0, 8)))
        return np.pad(values, ((0, 4), (0, 32 * ("ffn" in name or name == "logits"))), constant_values=7)

    dump = run()
    trace, _ = opaque(dump | {name: padded(name, dump[name]) for name in nodes_of(dump)})
    assert_agrees(layerdiff.check(trace, folder), dump)


def in_pieces(dump, rows_of_pieces):
    return [(piece, name, dump[name][rows]) for piece, rows in enumerate(rows_of_pieces) for name in nodes_of(dump)]


@pytest.mark.parametrize("fault", [None, "bias_missing_in_decode"])
@pytest.mark.parametrize("label", ["step{piece}_{role}_{layer}", "t{count}"])
def test_a_tensor_for_each_call(folder, run, label, fault):
    dump = thin(run(*[fault] * bool(fault)), "modules")
    pieces = in_pieces(dump, np.split(np.arange(20), [13, 18, 19]))
    trace = keep(dump, lambda name: False) | {
        label.format(piece=piece, count=count, role=role_of(name), layer=name[7:8]): values
        for count, (piece, name, values) in enumerate(pieces)
    }
    report = layerdiff.check(trace, folder)
    assert [(node.name, node.rows) for node in report.nodes] == [(name, 20) for name in nodes_of(dump)]
    assert grade(report, {"bias"}) == "named" if fault else report.verdict == "agrees"


def test_a_tensor_for_each_call_in_no_order(folder, run):
    dump = thin(run(), "layers")
    pieces = in_pieces(dump, np.split(np.arange(20), [13, 18, 19]))
    trace, _ = opaque(keep(dump, lambda name: False) | {f"{each[:2]}": each[2] for each in pieces}, ordered=False)
    report = layerdiff.check(trace, folder)
    assert_agrees(report, dump)
    assert {node.rows for node in report.nodes} == {20}


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", "/"])
def test_a_file_for_each_token(folder, run, tmp_path, suffix):
    dump = thin(run("relu_in_layer_1", calls=[CALLS[0]]), "layers")
    for token in range(13):
        arrays = {f"x{index}": dump[name][token] for index, name in enumerate(nodes_of(dump))}
        path = tmp_path / f"token{token}{suffix}"
        if suffix == "/":
            path.mkdir()
            for name, values in arrays.items():
                np.save(path / name, values)
        else:
            save_file(arrays, path) if suffix == ".safetensors" else np.savez(path, **arrays)
    report = layerdiff.check(tmp_path, folder, tokens=CALLS[0])
    assert [(node.name, node.rows) for node in report.nodes] == [(name, 13) for name in nodes_of(dump)]
    assert blamed(report) == {"layers.1.out"}


def test_one_name_for_every_layer(folder, run, tmp_path):
    dump = keep(run("gelu_for_silu"), lambda name: role_of(name) in ("attn_residual", "out"))
    with layerdiff.Recorder(tmp_path / "trace") as recorder:
        for call, tokens in enumerate(CALLS):
            recorder.begin_call(tokens)
            for name in nodes_of(dump):
                recorder.record("hidden", dump[name][dump["steps"] == call])
    report = layerdiff.check(tmp_path / "trace", folder, save_names=tmp_path / "names.toml")
    assert grade(report, {"activation"}) == "named"
    assert tomllib.loads((tmp_path / "names.toml").read_text()) == {"hidden": nodes_of(dump)}
    assert layerdiff.check(tmp_path / "trace", folder, names=tmp_path / "names.toml").findings == report.findings


def test_token_ids_under_another_name(folder, run):
    dump = thin(run(), "layers")
    trace, _ = opaque(dump)
    trace = {"a": trace.pop("tokens"), "b": trace.pop("steps"), "c": np.arange(20)} | trace
    report = layerdiff.check(trace, folder)
    assert_agrees(report, dump)
    assert report.calls == [13, 5, 1, 1]
    with pytest.raises(layerdiff.InputError, match="which tokens"):
        layerdiff.check({"chosen": dump["logits"].argmax(axis=1), "scores": dump["logits"]}, folder)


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
