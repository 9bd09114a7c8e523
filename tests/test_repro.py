"""The files of --repro must be enough to compute the right and the wrong output with plain NumPy."""

import re
import subprocess
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import layerdiff
from engines import gguf_files
from engines.plain_engine import Engine, thin, varied_calls
from engines.planted import FAULTS

CALLS = varied_calls(512)


@pytest.fixture
def repro(tiny_model, tmp_path):
    def save(fault, density="no_scores", file=None):
        folder = tiny_model("qwen2")
        dump = thin(Engine(folder, faults=[FAULTS[fault]], gguf=file).run(CALLS), density)
        report = layerdiff.check(dump, file or folder, repro=tmp_path / "repro")
        target = report.findings[0].evidence_node
        case = load_file(tmp_path / "repro" / f"1-{target}.safetensors")
        assert len(case["positions"]) == 1
        assert not np.allclose(case["actual"], case["expected"], atol=1e-3)
        np.testing.assert_allclose(case["cause"], case["actual"], atol=1e-4)
        return {re.sub(r"layers\.\d+\.", "", name): values for name, values in case.items()}, target, dump

    return save


def test_a_projection(repro, tmp_path):
    case, target, dump = repro("output_weight_transposed")
    np.testing.assert_array_equal(case["actual"], dump[target][case["positions"]])
    np.testing.assert_allclose(case["input.attn"] @ case["weight.attn_out"].T, case["expected"], atol=1e-5)
    np.testing.assert_allclose(case["input.attn"] @ case["weight.attn_out"], case["actual"], atol=1e-5)
    (snippet,) = re.findall(r"```python\n(.*?)```", (tmp_path / "repro" / "README.md").read_text(), re.DOTALL)
    assert float(subprocess.check_output([sys.executable, "-c", snippet], cwd=tmp_path / "repro")) > 0.5


def attend(case, keys):
    queries = case["input.q_rope"].reshape(4, 32)
    cached = [case[f"input.{role}"][:keys].reshape(keys, 2, 32).repeat(2, axis=1) for role in ("k_rope", "v")]
    weights = np.exp(np.einsum("hd,khd->hk", queries, cached[0]) / 32**0.5)
    return np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), cached[1]).reshape(1, -1)


def test_attention_is_cut_at_the_first_row_that_shows_it(repro):
    case, _, _ = repro("mix_stops_after_40_keys")
    assert case["positions"].tolist() == [40]
    np.testing.assert_allclose(attend(case, 41), case["expected"], atol=1e-5)


def test_keys_that_nothing_reads_are_left_out(repro):
    case, _, _ = repro("kv_heads_tiled")
    assert len(case["input.k_rope"]) == len(case["input.v"]) == case["positions"][0] + 1 < 4


def test_a_fault_that_looks_ahead_keeps_the_later_keys(repro):
    case, _, _ = repro("causal_mask_missing")
    np.testing.assert_allclose(attend(case, len(case["input.k_rope"])), case["actual"], atol=1e-5)


def test_scores_have_their_own_layout(repro):
    case, _, _ = repro("score_scale_7_percent", "full")
    keys = case["input.k_cache"].reshape(-1, 2, 32).repeat(2, axis=1)
    scores = np.einsum("qhd,khd->hqk", case["input.q_rope"].reshape(1, 4, 32), keys) / 32**0.5
    np.testing.assert_allclose(scores, case["expected"], atol=1e-5)


def test_the_embedding_table_is_cut_too(repro):
    case, _, _ = repro("embedding_times_root_width")
    np.testing.assert_array_equal(case["weight.embed.table"], case["expected"])


def test_a_sparse_trace_gives_the_whole_region(repro):
    case, _, _ = repro("rope_neighbours", "layers")
    assert {"weight.q", "weight.q.bias", "weight.ffn_out"} <= case.keys()


def test_quantised_weights_come_with_their_bytes(repro, tiny_model, tmp_path):
    case, target, _ = repro(
        "output_weight_transposed", file=gguf_files.convert(tiny_model("qwen2"), tmp_path / "model.gguf", "Q8_0")
    )
    blocks = case[f"blocks.blk.{target.split('.')[1]}.attn_output.weight"]
    np.testing.assert_array_equal(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0), case["weight.attn_out"])


def test_other_files_are_left_alone(tiny_model, cli, tmp_path):
    np.savez(tmp_path / "trace.npz", **thin(Engine(tiny_model("qwen2")).run(CALLS), "logits"))
    arguments = ("check", tmp_path / "trace.npz", "--model", tiny_model("qwen2"), "--repro")
    for taken in (tmp_path, tmp_path / "trace.npz", tmp_path / "trace.npz" / "inside"):
        done = cli(*arguments, taken)
        assert (done.status, "--repro" in done.err) == (2, True)
    assert "saved nothing" in cli(*arguments, tmp_path / "new").out
    assert [path.name for path in tmp_path.iterdir()] == ["trace.npz"]
