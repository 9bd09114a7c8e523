"""Tensors find their nodes with any axes, fused, padded or in pieces."""

import tomllib

import numpy as np
import pytest
from safetensors.numpy import save_file

import layerdiff
from disguises import nodes_of, opaque, with_shuffled_axes
from engines.densities import role_of
from engines.plain_engine import thin, varied_calls
from pairings import CALLS, HEAD_SIZE, assert_agrees, fused, keep
from scoring import blamed, grade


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
