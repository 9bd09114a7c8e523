"""Gemma, Phi-3, YaRN and mixtures of experts, healthy and with the mistakes that are made in porting them."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import layerdiff
from engines import gguf_edits, gguf_files, tiny_models
from engines.porting_mistakes import MISTAKES
from layerdiff.analysis.causes.candidates import list_suspects
from layerdiff.analysis.causes.suspect import changes_of
from layerdiff.faults.definition import Site
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.models import architectures
from layerdiff.trace.trace import Record
from layerdiff.weights.tensor import StoredTensor
from porting import DENSITIES, thinned, traced
from scoring import blamed, reproduced


def causes(report):
    return [cause.id for cause in reproduced(report)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*tiny_models.MORE_NAMES, tiny_models.PLAIN_MIXTURE])
def test_every_node_of_a_healthy_model_agrees(tiny_model, name, dtype):
    report = layerdiff.check(model=tiny_model(name), engine="transformers", dtype=dtype, attention="eager", length=48)
    assert report.verdict == "agrees", report
    agreeing = {node.name for node in report.nodes if node.status == "agrees"}
    assert agreeing == set(layerdiff.load_model(tiny_model(name)).graph.nodes)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(tiny_model, name):
    mistake = MISTAKES[name]
    report = layerdiff.check(traced(tiny_model(mistake.model), mistake), tiny_model(mistake.model))
    assert causes(report) == [mistake.fault], report
    assert len(report.findings) == 1
    assert {node.rpartition(".")[2] for node in blamed(report)} == set(mistake.roles)


@pytest.mark.parametrize("name", ["window_on_odd_layers", "weights_not_renormalised", "three_experts_for_two"])
def test_layer_outputs_in_bfloat16_are_enough(tiny_model, name):
    mistake = MISTAKES[name]
    trace = traced(tiny_model(mistake.model), mistake, "bfloat16")
    assert causes(layerdiff.check(thinned(trace, "layers"), tiny_model(mistake.model))) == [mistake.fault]


def chosen(trace, layer):
    return np.sort(np.concatenate([each.load() for each in trace.records if each.name == f"layers.{layer}.experts"]))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_a_near_tie_is_no_fault_at_any_density(tiny_model, name):
    folder = tiny_model(name)
    trace, exact = traced(folder, dtype="bfloat16", seed=1), traced(folder, seed=1)
    assert any((chosen(trace, layer) != chosen(exact, layer)).any() for layer in range(4))
    densities = [*DENSITIES, lambda role: role != "router", lambda role: role not in ("experts", "expert_weights")]
    for density in densities:
        report = layerdiff.check(thinned(trace, density), folder)
        assert report.verdict == "agrees", report
    assert any("near tie" in gap for gap in report.gaps)


@pytest.mark.parametrize(("gap", "verdict"), [(0, "agrees"), (2**-7, "agrees"), (2**-3, "diverges")])
def test_the_other_side_of_a_tie_is_right_only_within_rounding(tiny_model, gap, verdict):
    import ml_dtypes

    logits = np.array([[3, -1, 1 + gap, 0.5, 1, -2, 0.25, -0.75]], ml_dtypes.bfloat16)
    trace = {"tokens": np.array([5]), "layers.0.router": logits, "layers.0.experts": np.array([[4, 0]])}
    report = layerdiff.check(trace, tiny_model("mixtral"), precision="bfloat16", budget=0)
    (node,) = (node for node in report.nodes if node.name == "layers.0.experts")
    assert (node.excess <= 1) == (verdict == "agrees")


def test_weights_without_their_ids_are_left_out(tiny_model):
    trace = thinned(traced(tiny_model("mixtral")), lambda role: role != "experts")
    report = layerdiff.check(trace, tiny_model("mixtral"))
    assert report.verdict == "agrees"
    assert any("without the ids of its experts" in gap for gap in report.gaps)


def test_only_the_chosen_experts_are_read(tiny_model, tmp_path, monkeypatch):
    model = layerdiff.load_model(gguf_files.convert(tiny_model("qwen3_moe"), tmp_path / "model.gguf", "Q8_0"))
    names, raw = set(), StoredTensor.raw
    monkeypatch.setattr(StoredTensor, "raw", lambda tensor, *rows: names.add(tensor.name) or raw(tensor, *rows))
    wanted = dict.fromkeys(("layers.0.experts", "layers.0.out"), np.arange(1))
    ((choice,),) = dict(Evaluator(model.graph, model.store, Run.from_calls([[7]])).values(wanted))["layers.0.experts"]
    assert choice.sum() == 4
    assert {name for name in names if "_exps" in name} == {
        f"blk.0.ffn_{part}_exps.weight[{index}]" for part in ("gate", "up", "down") for index in np.flatnonzero(choice)
    }


def test_scores_may_be_captured_before_their_cap(tiny_model):
    def uncapped(record):
        if not record.name.endswith("scores"):
            return record
        return replace(record, load=lambda: np.float32(5 * np.arctanh(record.load().astype(np.float64) / 5)))

    trace = traced(tiny_model("gemma2"))
    report = layerdiff.check(replace(trace, records=list(map(uncapped, trace.records))), tiny_model("gemma2"))
    assert report.verdict == "agrees", report
    assert any("before their soft cap" in note for note in report.notes)


def test_the_attention_factor_may_be_in_the_scores(tiny_model):
    def unscaled(record):
        if not record.name.endswith(("_rope", "k_cache")):
            return record
        return replace(record, load=lambda: record.load() / np.float32(1 + 0.1 * np.log(4)))

    trace = traced(tiny_model("yarn"))
    report = layerdiff.check(replace(trace, records=list(map(unscaled, trace.records))), tiny_model("yarn"))
    assert report.verdict == "agrees", report


@pytest.mark.parametrize(("added", "verdict"), [(0, "agrees"), (1, "agrees"), (2, "diverges")])
def test_a_loader_may_fold_the_one_into_a_norm(tiny_model, added, verdict):
    folder, name = tiny_model("gemma2"), "model.norm.weight"
    trace = thinned(traced(folder), "layers")
    trace.records.append(Record.holding(f"weights.{name}", load_file(folder / "model.safetensors")[name] + added))
    assert layerdiff.check(trace, folder).verdict == verdict


@pytest.mark.parametrize("name", ["gemma2", "gemma3_vision", "phi3", "mixtral"])
def test_outputs_of_modules_are_bound_by_their_names(tiny_model, tmp_path, name):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(name), attn_implementation="eager")
    tensors = {"input_ids": torch.arange(3, 23)[None]}
    for path, module in model.named_modules():

        def keep(module, inputs, output, path=path):
            if isinstance(first := output[0] if isinstance(output, tuple) else output, torch.Tensor):
                tensors[path] = first.clone()

        if not path.endswith(("experts", "activation_fn")):
            module.register_forward_hook(keep)
    with torch.no_grad():
        model(tensors["input_ids"])
    torch.save(tensors, tmp_path / "hooks.pt")
    report = layerdiff.check(tmp_path / "hooks.pt", tiny_model(name))
    assert report.verdict == "agrees", report
    own = {"gemma": "ffn_post_norm", "phi3": "ffn_gate", "mixtr": "router"}[name[:5]]
    assert {f"layers.1.{own}", "layers.1.ffn_norm", "layers.1.v"} <= {node.name for node in report.nodes}


@pytest.mark.parametrize("name", tiny_models.MORE_NAMES)
def test_a_healthy_conversion_passes_the_audit(tiny_model, tmp_path, name):
    converted = gguf_files.convert(tiny_model(name), tmp_path / "model.gguf", "Q8_0")
    report = layerdiff.audit(converted, tiny_model(name), tokens=list(range(40)))
    assert report.verdict == "agrees", report


def fused_experts(folder, target):
    """A copy with the experts stacked and fused, as transformers holds them in memory."""
    tensors = load_file(shutil.copytree(folder, target) / "model.safetensors")
    for layer in range(4):
        stem = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{stem}.{index}.{part}_proj.weight") for index in range(16)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{stem}.down_proj": down}
    save_file(tensors, target / "model.safetensors")
    return target


def test_experts_may_be_fused_in_one_file_only(tiny_model, tmp_path):
    fused = fused_experts(tiny_model("qwen3_moe"), tmp_path / "fused")
    report = layerdiff.audit(fused, gguf_files.convert(tiny_model("qwen3_moe"), tmp_path / "model.gguf"))
    assert report.verdict == "agrees", report
    assert "No weight loses anything." in report.notes


def setting(key, value):
    return lambda edit: edit.value("{}." + key).fill(value)


def tensor(name, change):
    return lambda edit: np.copyto(edit.tensors[name], change(edit.tensors[name].copy()))


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("gemma3", tensor("blk.1.attn_q_norm.weight", lambda weight: weight - 1), "norm.weight_offset"),
        ("gemma2", setting("attn_logit_softcapping", 30), "missing_or_extra_op.soft_cap"),
        ("phi3_long", setting("rope.scaling.attn_factor", 1), "scale.attention_factor"),
        ("phi3_long", tensor("rope_factors_long.weight", np.ones_like), "rope_frequency.long_factors"),
        ("mixtral", setting("expert_used_count", 1), "routing.count"),
        ("mixtral", tensor("blk.2.ffn_up_exps.weight", np.flipud), "weight_source.other_tensor"),
    ],
)
def test_a_converters_mistake_is_named(tiny_model, tmp_path, name, change, fault):
    with gguf_edits.edited(gguf_files.convert(tiny_model(name), tmp_path / "a.gguf"), tmp_path / "b.gguf") as edit:
        change(edit)
    assert causes(layerdiff.audit(tmp_path / "b.gguf", tiny_model(name), tokens=[1, 2])) == [fault]


def test_the_architecture_in_the_docs_can_be_added(tiny_model, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "architectures.md").read_text(encoding="utf-8")
    (tmp_path / "gemma.py").write_text(page.split("```python")[1].split("```")[0])
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    model = layerdiff.load_model(tiny_model("gemma"))
    report = layerdiff.check(model=model, engine="transformers", attention="eager", length=16)
    assert model.traced is None
    assert report.verdict == "agrees", report
    assert len(report.nodes) == len(model.graph.nodes)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_fault_of_one_kind_of_block_can_be_tried_on_the_other(tiny_model, layer):
    model, run = layerdiff.load_model(tiny_model(tiny_models.PLAIN_MIXTURE)), Run.from_calls([[3, 4], [5]])
    graph, node = model.graph, model.graph[f"layers.{layer}.ffn_out"]
    suspects = list_suspects(Site(node, node.operation, graph, model.store, run, error=np.inf), [node], graph)
    variants = [changes_of([each], graph, graph.nodes) for each in suspects]
    ((_, outputs),) = Evaluator(graph, model.store, run).variants({"layers.1.out": run.positions}, variants)
    assert len(outputs) > 30
