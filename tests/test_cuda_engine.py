"""The built-in engine with --device cuda. Without a GPU, Triton interprets the kernels of one layer."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import layerdiff
from engines import gguf_files, random_blocks, tiny_models
from engines.plain_server import running
from engines.talking_model import talking
from layerdiff.engine.cuda import attention, program
from layerdiff.engine.cuda.backend import lower_for_card
from layerdiff.engine.steps import Plain
from layerdiff.graph.node import Graph

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
ARCHITECTURES = (*tiny_models.NAMES, *tiny_models.MORE_NAMES)
IDS = np.random.default_rng(0).integers(3, 512, 700).tolist()
CALLS = [IDS[:33], IDS[33:283], [7], [9]] if HAS_GPU else [IDS[:12], IDS[12:15], [7]]


def on_gpu_but(names, *interpreted):
    return [name if name in interpreted else pytest.param(name, marks=needs_gpu) for name in names]


def affordable(path):
    """The model or, for the interpreter, its first layer."""
    model = layerdiff.load_model(path)
    if HAS_GPU:
        return model
    nodes = [node for node in model.graph if not node.layer]
    nodes[-2] = replace(nodes[-2], inputs=("layers.0.out",))
    return replace(model, graph=Graph(nodes))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_only_the_choice_of_experts_is_left_to_the_host(name, tiny_model):
    steps = lower_for_card(layerdiff.load_model(tiny_model(name)))
    roles = {step.node.role for step in steps if isinstance(step, Plain)}
    assert roles == ({"experts", "expert_weights", "out"} if name in ("mixtral", "qwen3_moe") else set())


@pytest.mark.parametrize("name", on_gpu_but(ARCHITECTURES, "gpt2", "gemma2"))
def test_every_architecture_agrees(name, tiny_model, card):
    report = layerdiff.check(model=affordable(tiny_model(name)), engine="builtin", device="cuda", tokens=CALLS)
    assert report.verdict == "agrees", report


@pytest.mark.parametrize("type_name", on_gpu_but(["F16", "BF16", "Q8_0", "Q4_K", "Q6_K", "Q5_1"], "Q5_1"))
def test_every_weight_type_agrees(type_name, tiny_model, tmp_path, monkeypatch, card):
    monkeypatch.setattr(gguf, "quantize", random_blocks.encode)
    monkeypatch.setattr(attention, "_SPAN_BYTES", 1024 if card.type == "cpu" else attention._SPAN_BYTES)  # to merge
    model = affordable(gguf_files.convert(tiny_model("qwen3"), tmp_path / "model.gguf", type_name))
    report = layerdiff.check(model=model, engine="builtin", device="cuda", tokens=CALLS)
    assert report.verdict == "agrees", report


def test_decoding_on_the_card_gives_the_tokens_of_the_cpu(tiny_model, card):
    model, count = affordable(tiny_model("llama")), 400 if HAS_GPU else 2
    engine = layerdiff.load_engine(model, device="cuda", context=5 + count - 1)
    ids = layerdiff.generate(engine, IDS[:5], max_tokens=999, ignore_eos=True).ids
    assert ids == layerdiff.generate(model, IDS[:5], max_tokens=count, ignore_eos=True).ids


@needs_gpu
def test_graphs_and_capture_leave_the_logits_unchanged(tiny_model, tmp_path):
    path = gguf_files.convert(tiny_model("llama"), tmp_path / "model.gguf", "F16")
    backend = layerdiff.load_engine(path, device="cuda").backend

    def logits(observer):
        calls = ((0, IDS[:512]), (512, IDS[512:600]), (600, [7]), (601, [9]))
        return [backend.forward(start, tokens, 1, observer) for start, tokens in calls]

    captured = logits(lambda name, values: None)
    for _ in range(3):  # launched, recorded and replayed
        np.testing.assert_array_equal(logits(None), captured)


@needs_gpu
def test_a_seed_repeats(tiny_model):
    engine = layerdiff.load_engine(tiny_model("llama"), device="cuda")
    options = {"temperature": 1, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:  # as the server runs it
        first, other, again = pool.map(
            lambda seed: layerdiff.generate(engine, IDS[:9], seed=seed, **options).ids, (1, 2, 1)
        )
    assert first == again != other


@needs_gpu
def test_check_names_a_planted_fault(tiny_model):
    report = layerdiff.check(model=tiny_model("llama"), engine="builtin", device="cuda", fault="cache.lost", length=32)
    assert "cache.lost" in [cause.id for finding in report.findings for cause in finding.causes]


@pytest.mark.parametrize(
    "command", [["generate", "--tokens", "4"], ["check", "--engine", "builtin"], ["check", "t.npz"]]
)
def test_without_a_gpu_or_the_extra_there_is_one_message(command, tiny_model, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = cli(*command, "--model", tiny_model("llama"), "--device", "cuda")
    assert (outcome.status, outcome.out) == (2, "")
    assert "--device cuda cannot run" in outcome.err
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "layerdiff[cuda]" in cli(*command, "--model", tiny_model("llama"), "--device", "cuda").err


def test_too_little_memory_is_one_message(tiny_model, cli, monkeypatch, card):
    def pack(type_name, stored):
        if HAS_GPU:
            torch.empty(1 << 42, device=card)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(program, "pack", pack)
    outcome = cli("generate", "--model", tiny_model("llama"), "--tokens", "4", "--device", "cuda")
    assert outcome.status == 2
    assert "too little free memory" in outcome.err


@needs_gpu
def test_the_server_agrees_on_both_apis(tiny_model, tmp_path):
    file = gguf_files.convert(talking(tiny_model("llama3"), tmp_path), tmp_path / "model.gguf", "F16")
    with running([sys.executable, "-m", "layerdiff", "serve", "--model", file, "--device", "cuda"]) as url:
        reports = [layerdiff.probe(url + path, file, seed=0) for path in ("", "/execute")]
    assert [(each.verdict, len(each.compared)) for each in reports] == [("agrees", 5)] * 2, reports
