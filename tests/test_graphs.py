"""Each graph against transformers, node by node and with nothing pinned, from each kind of model file."""

import functools
import json
import shutil

import numpy as np
import pytest

import layerdiff
from engines import gguf_files, tiny_models
from engines.rotary import neighbour_order
from layerdiff import InputError, load_model
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.models.architectures import build_graph
from layerdiff.models.files import open_files

RUN = Run.from_calls([np.random.default_rng(1).integers(512, size=41).tolist()])  # past Mistral's window
# float32 rounding through up to 30 layers.
LIMIT = 5e-5


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @functools.lru_cache(1)
    def record(folder):
        path = tmp_path_factory.mktemp("trace")
        layerdiff.capture("transformers", folder, path, tokens=RUN.tokens, dtype="float32", attention="eager")
        return {each.name: each.load() for each in layerdiff.read_trace(path).records}

    return record


def assert_same_nodes(path, expected, reordered=False):
    model = load_model(path)
    assert set(expected) == set(model.graph.nodes)
    errors = {}
    for name, (values,) in Evaluator(model.graph, model.store, RUN).values(dict.fromkeys(expected, RUN.positions)):
        node, theirs = model.graph[name], expected[name]
        if node.role in ("experts", "expert_weights"):
            ids, dense = expected[f"layers.{node.layer}.experts"], np.zeros_like(values)
            np.put_along_axis(dense, ids, 1 if node.role == "experts" else theirs, axis=1)
            theirs = dense
        elif not node.width:
            theirs = theirs.swapaxes(0, 1).reshape(len(RUN), -1)
        elif reordered and node.role in ("q", "k", "q_rope", "k_rope", "k_cache"):
            theirs = theirs[:, neighbour_order(node.width, node.width // node.heads)]
        errors[name] = np.linalg.norm(values - theirs) / np.linalg.norm(theirs)
    assert len(errors) == len(expected)
    assert not {name: error for name, error in errors.items() if not error < LIMIT}


def shard(folder, target):
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(target, max_shard_size="1MB")
    assert len(list(target.glob("*.safetensors"))) > 1
    return target


FORMS = {
    "safetensors": lambda folder, target: folder,
    "sharded": shard,
    "gguf": lambda folder, target: gguf_files.convert(folder, target / "model.gguf"),
    "split gguf": lambda folder, target: gguf_files.convert(folder, target / "model.gguf", split=3),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_tiny_models(name, form, tiny_model, reference, tmp_path):
    folder = tiny_model(name)
    reordered = "gguf" in form and name in ("llama", "llama3", "mistral", "mixtral")
    assert_same_nodes(FORMS[form](folder, tmp_path), reference(folder), reordered)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("name", tiny_models.MORE_NAMES)
def test_more_tiny_models(name, form, tiny_model, reference, tmp_path):
    test_tiny_models(name, form, tiny_model, reference, tmp_path)


@pytest.mark.parametrize(("fixture", "exact_type"), [("smollm_folder", "BF16"), ("gpt2_folder", "F32")])
def test_real_models(fixture, exact_type, request, reference, tmp_path):
    folder = request.getfixturevalue(fixture)
    assert_same_nodes(folder, reference(folder))
    path = gguf_files.convert(folder, tmp_path / "model.gguf", exact_type)
    assert_same_nodes(path, reference(folder), reordered=fixture == "smollm_folder")
    path.unlink()


def edited(folder, target, changes):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"rope_parameters": None, "rope_theta": 5e4, "hidden_act": "gelu"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, "layer_types": None}),
        ("mistral", {"sliding_window": None}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    ],
)
def test_settings_that_change_the_maths(name, changes, tiny_model, reference, tmp_path):
    folder = edited(tiny_model(name), tmp_path, changes)
    assert_same_nodes(folder, reference(folder))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "beta": 2}}, "beta"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "q_proj.bias"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"intermediate_size": 64}, "gate_proj"),
        ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps"),
        ("qwen2", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("qwen3", {"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_the_graph_lacks_is_refused_by_name(name, changes, named, tiny_model, tmp_path):
    with pytest.raises(InputError, match=named):
        build_graph(open_files(edited(tiny_model(name), tmp_path, changes)))


def test_a_missing_shard_is_named(tiny_model, tmp_path):
    first = gguf_files.convert(tiny_model("qwen2"), tmp_path / "model.gguf", split=3)
    (tmp_path / "model-00002-of-00003.gguf").unlink()
    with pytest.raises(InputError, match="00002-of-00003"):
        load_model(first)
