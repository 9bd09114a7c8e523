"""`--engine onnx`, on exports from PyTorch and on graphs of ONNX Runtime's fused operations."""

import functools
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

import layerdiff
from engines import onnx_graphs
from layerdiff.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's exporter has many

EXAMPLES = Path(__file__).parents[1] / "examples" / "other_engines"
TOKENS = "5,90,301,17,44,260,8,123,77,400;31,222,9;64;480"


@pytest.fixture(scope="module")
def exported(tiny_model, tmp_path_factory):
    export, folder = runpy.run_path(str(EXAMPLES / "export_onnx.py"))["export"], tmp_path_factory.mktemp("exports")

    @functools.cache
    def make(name, past_length=2, **changes):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tiny_model(name), attn_implementation="eager", **changes
        )
        path = folder / f"{len(list(folder.iterdir()))}.onnx"
        export(model, str(path), past_length)
        return path

    return make


def check(folder, path, **options):
    return layerdiff.check(model=folder, engine="onnx", onnx=path, tokens=TOKENS, threads=1, **options)


def causes(report):
    return [[cause.id for cause in finding.proven] for finding in report.findings]


def assert_agrees(report, roles):
    assert report.verdict == "agrees", report
    rows = {node.name: node.rows for node in report.nodes}
    assert [role for role in roles.split() if rows.get(f"layers.3.{role}") != 15] == []
    assert rows["logits"] == 15


@pytest.mark.parametrize(("name", "roles"), [("qwen3", "q_norm q_rope ffn_gate"), ("gpt2", "ffn_up")])
def test_an_export_agrees(tiny_model, exported, name, roles):
    report = check(tiny_model(name), exported(name))
    assert_agrees(report, f"attn_norm q k_cache v_cache probs attn attn_out attn_residual ffn_act out {roles}")
    assert report.calls == [10, 3, 1, 1]
    assert [note for note in report.notes if "without capture" in note]


def test_a_fault_of_the_export_is_named(tiny_model, exported):
    assert causes(check(tiny_model("llama"), exported("llama", rms_norm_eps=1e-2))) == [["norm.epsilon"]]


def test_two_graphs_agree_merged_or_as_two_files(tiny_model, exported, tmp_path):
    folder, graphs = (
        shutil.copytree(tiny_model("llama"), tmp_path / "model"),
        (exported("llama", None), exported("llama")),
    )
    assert_agrees(check(folder, onnx_graphs.merged(*graphs, tmp_path / "merged.onnx")), "q_rope k_cache attn out")
    (folder / "onnx").mkdir()
    for graph, name in zip(graphs, ("decoder_model", "decoder_with_past_model"), strict=True):
        shutil.copy(graph, folder / "onnx" / f"{name}.onnx")
    assert_agrees(check(folder, None), "q_rope k_cache attn out")
    shutil.copy(graphs[0], folder / "model.onnx")
    with pytest.raises(InputError, match="holds 2 exports"):
        check(folder, None)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_fused_operations_agree(tiny_model, tmp_path, dtype):
    (tmp_path / "links").mkdir()
    onnx_graphs.fused_llama(tiny_model("llama"), tmp_path / "model.onnx", dtype)
    for blob, name in enumerate(("model.onnx", "model.onnx_data")):  # as in a hub's cache
        (tmp_path / "links" / name).symlink_to((tmp_path / name).rename(tmp_path / str(blob)))
    report = check(tiny_model("llama"), tmp_path / "links")
    assert_agrees(report, "q k k_cache v_cache attn attn_residual ffn_norm out")
    assert report.precision.startswith(np.dtype(dtype).name)


def test_a_fault_inside_fused_attention_is_named(tiny_model, tmp_path):
    path = onnx_graphs.fused_llama(tiny_model("llama"), tmp_path / "model.onnx", rotary_interleaved=1)
    assert causes(check(tiny_model("llama"), path)) == [["rope_pairing.adjacent"]]


def test_an_export_of_fixed_length_with_no_cache(tiny_model, tmp_path):
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"))

        def forward(self, ids):
            return self.model(ids, attention_mask=torch.full((1, 1, 20, 20), -1e9).triu(1), use_cache=False).logits

    path = tmp_path / "model.onnx"
    torch.onnx.export(Logits().eval(), (torch.ones(1, 20).long(),), path, dynamo=False)
    assert_agrees(check(tiny_model("llama"), path), "q_rope probs attn out")
    with pytest.raises(InputError, match="exactly 20 tokens"):
        layerdiff.check(model=tiny_model("llama"), engine="onnx", onnx=path)


def quantise(model):
    model.graph.node[-2].op_type = "MatMulNBits"


def add_input(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, [1, 3]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "not an ONNX file"),
        (lambda path: path.with_suffix(".onnx_data").unlink(), "file of its weights"),
        (quantise, "is quantised"),
        (add_input, "'pixels'"),
    ],
)
def test_what_cannot_run_is_refused(tiny_model, tmp_path, damage, cause):
    path = onnx_graphs.fused_llama(tiny_model("llama"), tmp_path / "model.onnx")
    if damage in (quantise, add_input):
        damage(model := onnx.load(path, load_external_data=False))
        path.write_bytes(model.SerializeToString())
    else:
        damage(path)
    with pytest.raises(InputError, match=cause):
        check(tiny_model("llama"), path)


def test_other_logits_without_capture_are_judged(tiny_model, exported, tmp_path):
    folder = tiny_model("llama")
    trace = layerdiff.read_trace(
        layerdiff.capture("onnx", folder, tmp_path / "t", onnx=exported("llama"), tokens=TOKENS)
    )
    records = [
        replace(each, load=lambda each=each: 2 * each.load()) if "without capture" in each.name else each
        for each in trace.records
    ]
    (finding,) = layerdiff.check(replace(trace, records=records), folder, budget=0).findings
    assert finding.title.startswith("Only without capture")


def test_a_provider_that_does_not_start_is_not_replaced_by_the_cpu(tiny_model, exported, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(InputError, match="could not start"):
        check(tiny_model("llama"), exported("llama"), device="CUDAExecutionProvider")


def test_the_export_of_another_model_is_refused(tiny_model, exported):
    with pytest.raises(InputError, match="model that was exported"):
        check(tiny_model("mistral"), exported("llama"))


def test_a_failing_call_is_a_crash_and_what_came_before_is_checked(tiny_model, tmp_path):
    path = onnx_graphs.fused_llama(tiny_model("llama"), tmp_path / "model.onnx")  # its RoPE tables have 128 rows
    report = layerdiff.check(model=tiny_model("llama"), engine="onnx", onnx=path, tokens=[range(3, 9), range(130)])
    assert (report.verdict, report.calls) == ("inconclusive", [6])
    assert "forward call 1" in " ".join(report.gaps)
