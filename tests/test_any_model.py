"""Architectures with no built-in graph, for which transformers is the reference."""

import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import layerdiff
from engines import gguf_files, remote_model
from engines import other_architectures as others
from layerdiff.errors import InputError

# For each: what is spoilt, how, and the nodes and the kind of cause that the report must give.
FAULTS = {
    "gpt_neox": [  # parallel residuals, and QKV fused head by head
        ("gpt_neox.layers.1.attention.query_key_value.weight", "transposed", "1.q 1.k 1.v", "weight_layout"),
        ("gpt_neox.layers.3.mlp.dense_4h_to_h.bias", "zeros", "3.ffn_out", "bias"),
    ],
    "deepseek_v3": [  # latent attention, and experts that are chosen by group
        ("model.layers.0.self_attn", "unscaled scores", "0.attn", "scale"),
        ("model.layers.2.mlp.experts.act_fn", "gelu", "2.ffn_experts", "activation"),
    ],
    "mamba": [
        ("backbone.layers.0.mixer.D", "zeros", "0.mixer_out_in", "weight_source"),
        ("backbone.layers.2.mixer.conv1d.weight", "reversed", "2.mixer_x_in", "weight_layout"),
    ],
    "qwen3_next": [  # gated delta layers between attention layers
        ("model.layers.0.linear_attn", "scaled", "0.linear_attn_out", "scale"),
        ("model.layers.2.mlp.gate.weight", "previous layer's", "2.router", "weight_source"),
    ],
    "bloom": [  # ALiBi, and a norm on the embedding
        ("transformer.h.0.self_attention.dense.bias", "zeros", "0.attn_out", "bias"),
        ("transformer.h.2.input_layernorm.weight", "previous layer's", "2.attn_norm", "weight_source"),
    ],
    "olmo2": [  # norms after the branches
        ("model.layers.1.mlp.act_fn", "gelu", "1.ffn_act", "activation"),
        ("model.layers.2.self_attn", "unscaled scores", "2.attn", "scale"),
    ],
    "gpt_oss": [  # attention sinks and clamped experts
        ("model.layers.1.self_attn", "unscaled scores", "1.attn", "scale"),
        ("model.layers.3.mlp.experts.down_proj_bias", "zeros", "3.ffn_out", "bias"),
    ],
    "opt": [  # learnt positions that start at 2
        ("model.decoder.layers.0.fc1", "scaled", "0.ffn_up", "scale"),
        ("model.decoder.layers.3.self_attn.v_proj.weight", "transposed", "3.v", "weight_layout"),
    ],
}


@pytest.fixture(scope="module")
def model(other_model):
    return functools.cache(lambda name: layerdiff.load_model(other_model(name)))


def captured(network, folder, **options):
    with layerdiff.capture_model(network, folder / "trace"):
        others.generate(network, **options)
    return folder / "trace"


def summary(report):
    return [
        (" ".join(node.removeprefix("layers.") for node in each.nodes), [(c.kind, c.status) for c in each.causes])
        for each in report.findings
    ]


def with_config(source, target, **changes):
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


@pytest.mark.parametrize("name", FAULTS)
def test_a_healthy_model_agrees_in_bfloat16(name, model):
    report = layerdiff.check(model=model(name), engine="transformers", dtype="bfloat16")
    assert report.verdict == "agrees", report
    assert {"embed", "layers.3.out", "final_norm", "logits"} < {node.name for node in report.nodes}
    assert len(report.calls) > 8
    assert not [gap for gap in report.gaps if gap.startswith("Left out")]
    assert "The reference is transformers" in report.notes[0]


@pytest.mark.parametrize("name", FAULTS)
def test_two_faults_are_found_at_their_modules(name, model, other_model, tmp_path):
    network = others.load(other_model(name))
    for path, fault, _, _ in FAULTS[name]:
        others.plant(network, path, fault)
    report = layerdiff.check(captured(network, tmp_path), model(name))
    assert summary(report) == [(nodes, [(kind, "reproduced")]) for _, _, nodes, kind in FAULTS[name]]


@pytest.mark.parametrize("name", ["deepseek_v3", "mamba"])
def test_float32_shows_a_fault_that_bfloat16_would_hide(name, model, other_model, tmp_path):
    network = others.load(other_model(name), "float32")
    assert layerdiff.check(captured(network, tmp_path), model(name)).verdict == "agrees"
    path, node = {
        "deepseek_v3": ("model.layers.1.mlp.experts.down_proj", "layers.1.ffn_experts"),
        "mamba": ("backbone.layers.1.mixer.conv1d.weight", "layers.1.mixer_x_in"),
    }[name]
    network.get_parameter(path).mul_(1.0002)
    report = layerdiff.check(captured(network, tmp_path), model(name), budget=0)
    assert [finding.nodes for finding in report.findings] == [[node]]


def test_a_padded_batch_with_a_latent_cache(model, other_model, tmp_path):
    network, ids = others.load(other_model("deepseek_v3")), torch.arange(10, 34).reshape(2, 12)
    with layerdiff.capture_model(network, tmp_path / "trace"):
        network.generate(ids, attention_mask=(ids > 13).long(), max_new_tokens=3, do_sample=False, pad_token_id=0)
    report = layerdiff.check(tmp_path / "trace", model("deepseek_v3"))
    assert report.verdict == "agrees", report
    assert not [gap for gap in report.gaps if "kv_b" in gap]


def test_a_padding_token_of_zeros_is_no_fault(other_model, tmp_path):
    folder = with_config(other_model("granite"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert layerdiff.check(model=folder, engine="transformers", tokens=[5, 0, 7]).verdict == "agrees"


@pytest.mark.parametrize(
    ("name", "path", "fault", "node", "kind"),
    [
        ("whisper", "model.decoder.layers.0.self_attn.q_proj.weight", "transposed", "0.q", "weight_layout"),
        ("cohere2", "model.layers.0.self_attn", "unscaled scores", "0.attn", "scale"),
    ],
    ids=["keys without a bias", "global layers without RoPE"],
)
def test_the_catalogue_assumes_no_regular_layers(name, path, fault, node, kind, model, other_model, tmp_path):
    network = others.load(other_model(name))
    others.plant(network, path, fault)
    assert summary(layerdiff.check(captured(network, tmp_path), model(name))) == [(node, [(kind, "reproduced")])]


def test_near_ties_between_experts_are_no_fault(other_model, tmp_path):
    folder = with_config(other_model("gpt_oss"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, values in tensors.items():
        if "router" in name:  # experts 0 to 3 are tied within bfloat16's noise, for every token
            values[:4] = values[0] * np.random.default_rng(0).normal(1, 1e-3, values[:4].shape)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert layerdiff.check(model=folder, engine="transformers", dtype="bfloat16").verdict == "agrees"


def test_plain_attention_gets_the_causes_of_a_built_in_graph(model, other_model, tmp_path):
    network = others.load(other_model("gpt_neox"))
    network.gpt_neox.rotary_emb.inv_freq.div_(4)
    (finding,) = layerdiff.check(captured(network, tmp_path), model("gpt_neox")).findings
    assert {cause.kind for cause in finding.causes} == {"rope_frequency"}


def test_attention_stays_the_models_own_where_it_differs_only_later(other_model):
    """Llama 4 attends within chunks, here of 24 tokens, which a short run cannot tell from plain attention."""
    model = layerdiff.load_model(other_model("llama4_text", use_qk_norm=False))
    assert "layers.0.probs" in model.for_length(20).graph
    assert "layers.0.probs" not in model.for_length(40).graph
    assert layerdiff.check(model=model, engine="transformers", length=40).verdict == "agrees"


def test_a_state_that_is_lost_between_calls_is_named(model, other_model, tmp_path):
    network = others.load(other_model("mamba"))

    def forget(module, arguments, options):
        return arguments, options | {"cache": None}

    network.backbone.layers[1].mixer.register_forward_pre_hook(forget, with_kwargs=True)
    report = layerdiff.check(captured(network, tmp_path), model("mamba"))
    assert summary(report) == [("1.mixer_x_in 1.mixer_out_in", [("cache", "reproduced")])]


@pytest.mark.parametrize("naming", ["nodes", "modules"])
def test_a_users_own_dump(naming, model, other_model, tmp_path):
    network, ids, dump = others.load(other_model("gpt_neox")), np.arange(10, 40), {}
    others.plant(network, "gpt_neox.layers.2.mlp.dense_4h_to_h.bias", "zeros")

    def keep(path, output):
        rows = (output[0] if isinstance(output, tuple) else output)[0].float().numpy()
        _, _, layer, *module = path.split(".")
        if naming == "modules":
            dump[path] = rows
        elif "query_key_value" in module:
            parts = rows.reshape(len(ids), 4, 3, -1).transpose(2, 0, 1, 3)
            dump.update({f"layers.{layer}.{role}": part for role, part in zip("qkv", parts, strict=True)})
        else:
            role = {"attention": "attn_out", "mlp": "ffn_out", "": "out"}["".join(module)]
            dump[f"layers.{layer}.{role}"] = rows

    for layer in range(4):
        for module in ("", ".attention", ".attention.query_key_value", ".mlp"):
            path = f"gpt_neox.layers.{layer}{module}"
            network.get_submodule(path).register_forward_hook(lambda _, given, out, path=path: keep(path, out))
    network(torch.from_numpy(ids)[None])
    np.savez(tmp_path / "dump.npz", tokens=ids, **dump)
    report = layerdiff.check(tmp_path / "dump.npz", model("gpt_neox"))
    assert len(report.nodes) == 24
    assert summary(report) == [("2.ffn_out", [("bias", "reproduced")])]


def test_a_setting_that_the_graph_lacks_takes_this_path(tiny_model, tmp_path):
    folder = with_config(tiny_model("llama"), tmp_path / "model", hidden_act="mish")
    report = layerdiff.check(model=folder, engine="transformers", length=16)
    assert report.verdict == "agrees"
    assert "hidden_act = 'mish'" in report.notes[0]
    report = layerdiff.check(captured(others.load(tiny_model("llama")), tmp_path), folder, budget=0)
    assert [finding.nodes for finding in report.findings] == [[f"layers.{layer}.ffn_act" for layer in range(4)]]


def test_remote_code_runs_only_when_it_is_trusted(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, marker = tmp_path / "model", tmp_path / "ran"
    classes = {"AutoConfig": "own.RemoteConfig", "AutoModelForCausalLM": "own.RemoteModel"}
    torch.manual_seed(0)
    remote_model.RemoteModel(remote_model.RemoteConfig(auto_map=classes, initializer_range=0.2)).save_pretrained(folder)
    (folder / "own.py").write_text(f"{Path(remote_model.__file__).read_text()}\nopen({str(marker)!r}, 'w').close()\n")
    arguments = ["check", "--engine", "transformers", "--dtype", "bfloat16", "--model", folder]
    done = cli(*arguments)
    assert (done.status, marker.exists()) == (2, False)
    assert "--trust-remote-code" in done.err
    done = cli(*arguments, "--trust-remote-code")
    assert (done.status, marker.exists()) == (0, True), done


def test_without_pytorch_the_message_says_what_to_install(other_model, monkeypatch):
    folder = other_model("opt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"no graph for the architecture 'opt'.*pip install 'layerdiff\[torch\]'"):
        layerdiff.load_model(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, "knows the architecture 'unheard_of'"),
        ({"num_hidden_layers": 5}, r"layers\.4\..* is missing"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
    ],
)
def test_what_cannot_be_the_reference_is_refused(changes, message, other_model, tmp_path):
    with pytest.raises(InputError, match=message):
        layerdiff.load_model(with_config(other_model("opt"), tmp_path / "model", **changes))


def test_a_model_that_sees_later_tokens_is_refused(other_model):
    with pytest.raises(InputError, match="depend on the tokens after it"):
        layerdiff.load_model(other_model("bert"))


def test_a_gguf_file_needs_its_own_original(other_model, tmp_path):
    path = others.convert(other_model("granite"), tmp_path / "model.gguf", "Q8_0")
    with pytest.raises(InputError, match="pass as --original"):
        layerdiff.load_model(path)
    with pytest.raises(InputError, match="is not a conversion of"):
        layerdiff.load_model(path, original=other_model("gpt_neox"))


def test_a_damaged_matrix_is_the_files_fault(other_model, tmp_path):
    folder, name = with_config(other_model("granite"), tmp_path / "model"), "model.layers.2.mlp.up_proj.weight"
    healthy = layerdiff.audit(others.convert(folder, tmp_path / "good.gguf", "Q4_0"), other_model("granite"))
    assert healthy.verdict == "agrees"
    tensors = load_file(folder / "model.safetensors")
    tensors[name][40:42] = 0
    tensors["model.layers.3.mlp.gate_proj.weight"][:] = 0
    tensors["model.layers.1.self_attn.o_proj.weight"] *= 3
    save_file(tensors, folder / "model.safetensors")
    report = layerdiff.audit(others.convert(folder, tmp_path / "bad.gguf", "Q4_0"), other_model("granite"))
    found = [(each.source, *each.nodes, *(cause.id for cause in each.causes)) for each in report.findings]
    assert found == [("file", "layers.2.ffn_up"), ("file", "layers.3.ffn_gate", "weight_source.zeros")]
    assert report.gaps[0].startswith("model.layers.1.self_attn.o_proj.weight: not found")


@pytest.mark.parametrize(
    ("name", "changes", "verdict", "words"),
    [
        ("olmo2", {"use_cache": False}, "agrees", "No weight loses anything"),
        ("olmo2", {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}, "diverges", "RoPE base is 77"),
        ("olmo2", {"max_position_embeddings": 999}, "inconclusive", "max_position_embeddings is 999"),
        ("deepseek_v3", {"routed_scaling_factor": 7.0}, "diverges", "routed_scaling_factor is 7.0, not 2.5"),
    ],
)
def test_an_audit_passes_no_setting_that_differs(name, changes, verdict, words, other_model, tmp_path):
    report = layerdiff.audit(with_config(other_model(name), tmp_path / "model", **changes), other_model(name))
    assert (report.verdict, words in str(report)) == (verdict, True), report


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"model_type": "smollm3", "no_rope_layers": [1] * 4, "pad_token_id": 0}, "agrees"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e5, "factor": 2.0}}, "inconclusive"),
    ],
)
def test_a_traced_original_of_a_file_with_a_built_in_graph(changes, verdict, tiny_model, tmp_path):
    converted = gguf_files.convert(tiny_model("llama"), tmp_path / "model.gguf", "Q8_0")
    report = layerdiff.audit(converted, with_config(tiny_model("llama"), tmp_path / "model", **changes))
    assert report.verdict == verdict, report
