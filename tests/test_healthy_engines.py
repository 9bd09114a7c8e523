"""No false alarm, wherever an engine rounds and however little it captures."""

import numpy as np
import pytest

import layerdiff
from engines.plain_engine import CONVENTIONS, DENSITIES, HEALTHY, Engine, Rounding, varied_calls
from scoring import check, quantised, run_engine


def assert_agrees(report):
    assert report.verdict == "agrees", str(report)
    assert all(node.status == "agrees" for node in report.nodes)


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "qwen3"])
@pytest.mark.parametrize("rounding", HEALTHY)
def test_every_style_of_rounding_at_every_density(tiny_model, name, rounding):
    dump = run_engine(tiny_model(name), rounding=rounding, seed=3)
    for density in DENSITIES:
        assert_agrees(check(dump, tiny_model(name), density))


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
@pytest.mark.parametrize("rounding", ["float32", "bfloat16_fused"])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_different_but_right(tiny_model, name, rounding, convention):
    dump = run_engine(tiny_model(name), rounding=rounding, conventions=CONVENTIONS[convention])
    for density in ("full", "no_scores", "modules", "layers"):
        assert_agrees(check(dump, tiny_model(name), density))


@pytest.mark.parametrize("length", [1, 2, 8, 300])
@pytest.mark.parametrize("rounding", ["float32", "float16_unfused", "bfloat16_fused"])
def test_any_length_in_one_call(tiny_model, length, rounding):
    calls = [np.random.default_rng(length).integers(400, size=length).tolist()]
    dump = run_engine(tiny_model("mistral"), rounding=rounding, calls=calls)
    for density in ("full", "layers", "last_logits"):
        assert_agrees(check(dump, tiny_model("mistral"), density))


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("activations", [False, True])
def test_quantised_weights(tiny_model, type_name, activations):
    folder = tiny_model("llama")
    file = quantised(folder, type_name)
    dump = Engine(folder, Rounding(quantised_activations=activations), gguf=file).run(varied_calls(400, seed=0))
    for density in ("full", "layers", "logits"):
        report = check(dump, file, density)
        assert_agrees(report)
        assert ("8-bit activations" in report.precision) == activations


@pytest.mark.parametrize("model", ["smollm_folder", "gpt2_folder"])
@pytest.mark.parametrize("rounding", ["float32", "float32_float16_cache", "bfloat16_unfused"])
def test_real_weights(request, model, rounding):
    folder = request.getfixturevalue(model)
    dump = run_engine(folder, rounding=rounding)
    for density in ("full", "layers"):
        assert_agrees(check(dump, folder, density))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_transformers(tiny_model, dtype, attention):
    for name in ("gpt2", "qwen3"):
        assert_agrees(layerdiff.check(model=tiny_model(name), engine="transformers", dtype=dtype, attention=attention))


def test_a_hidden_cache_type_is_a_note(tiny_model):
    report = check(run_engine(tiny_model("qwen2"), rounding="float32_float16_cache"), tiny_model("qwen2"), "layers")
    assert any("KV cache holds float16" in note for note in report.notes)
    assert report.precision == "float32, float16 cache"
