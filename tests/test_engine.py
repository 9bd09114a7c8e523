"""The built-in engine: its parity, its capture and its planted faults."""

import gguf
import numpy as np
import pytest

import layerdiff
from engines import gguf_files, random_blocks, tiny_models
from layerdiff.engine.cpu.backend import ABILITIES
from layerdiff.engine.loading import prepare
from layerdiff.engine.lowering import lower
from layerdiff.engine.planting import plant
from layerdiff.engine.steps import Plain
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run

ARCHITECTURES = (*tiny_models.NAMES, *tiny_models.MORE_NAMES)
IDS = np.random.default_rng(0).integers(3, 512, 300).tolist()


def plain_roles(model):
    return {step.node.role for step in lower(layerdiff.load_model(model), ABILITIES) if isinstance(step, Plain)}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_is_fused_and_agrees(name, tiny_model):
    assert plain_roles(tiny_model(name)) <= {"embed", "experts", "expert_weights", "out"}
    report = layerdiff.check(model=tiny_model(name), engine="builtin", tokens=[IDS[:33], IDS[33:43], [7], [9]])
    assert report.verdict == "agrees", report


@pytest.mark.parametrize("type_name", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "Q5_1"])
def test_every_weight_type_agrees(type_name, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "quantize", random_blocks.encode)
    path = gguf_files.convert(tiny_model("qwen3"), tmp_path / "model.gguf", type_name)
    assert layerdiff.load_model(path).store.tensors["blk.0.attn_output.weight"].block > 1 or "F" in type_name
    assert ("attn_out" in plain_roles(path)) == (type_name == "Q5_1")
    report = layerdiff.check(model=path, engine="builtin", tokens=[IDS[:19], [7], [9]])
    assert report.verdict == "agrees", report


def test_quantised_experts_agree(tiny_model, tmp_path):
    path = gguf_files.convert(tiny_model("mixtral"), tmp_path / "model.gguf", "Q8_0")
    assert "ffn_out" not in plain_roles(path)
    report = layerdiff.check(model=path, engine="builtin", tokens=[IDS[:19], [7], [9]])
    assert report.verdict == "agrees", report


def test_sizes_that_fill_no_whole_vector_agree(tmp_path):
    import transformers

    sizes = {"hidden_size": 60, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=515, num_hidden_layers=2, head_dim=40, initializer_range=0.2, **sizes)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    report = layerdiff.check(model=tmp_path, engine="builtin", tokens=[IDS[:35], [7]], threads=2)
    assert report.verdict == "agrees", report


@pytest.mark.parametrize("fixture", ["gpt2_folder", "smollm_folder"])
def test_greedy_text_equals_that_of_transformers(fixture, request):
    import torch
    import transformers

    folder, prompt = request.getfixturevalue(fixture), "The lighthouse keeper opened the door, and"
    generation = layerdiff.generate(folder, prompt, max_tokens=64, ignore_eos=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer(prompt).input_ids
    # If each token is the likeliest after those before it, greedy decoding gives this text. One call shows that.
    with torch.no_grad():
        likeliest = network(torch.tensor([ids + generation.ids[:-1]])).logits[0, len(ids) - 1 :].argmax(-1).tolist()
    assert len(likeliest) == 64
    assert (generation.ids, generation.text) == (likeliest, tokenizer.decode(likeliest))


def test_logits_do_not_depend_on_chunks_threads_or_earlier_sequences(tiny_model, tmp_path):
    model = layerdiff.load_model(gguf_files.convert(tiny_model("mistral"), tmp_path / "model.gguf", "Q8_0"))
    whole = prepare(model, rows=300, threads=1)[0].forward(0, IDS, 300)
    backend, _ = prepare(model, threads=5)
    backend.forward(0, IDS[::-1][:128], 0)
    for start, stop in ((0, 1), (1, 129), (129, 130), (130, 133), (133, 260), (260, 261), (261, 300)):
        np.testing.assert_array_equal(backend.forward(start, IDS[start:stop], 1)[0], whole[stop - 1])


def test_a_long_generation_leaves_a_trace_that_agrees(tiny_model, tmp_path):
    options = {"max_tokens": 8, "ignore_eos": True}
    engine = layerdiff.load_engine(tiny_model("llama"))
    traced = layerdiff.generate(engine, IDS[:140], trace=tmp_path / "trace", **options)
    assert traced.ids == layerdiff.generate(engine, IDS[:140], **options).ids
    trace = layerdiff.read_trace(tmp_path / "trace")
    assert list(map(len, trace.calls)) == [128, 12, *[1] * 7]
    assert [record.load()[0] for record in trace.records if record.name == "next_token"] == traced.ids
    assert layerdiff.check(tmp_path / "trace", tiny_model("llama")).verdict == "agrees"


@pytest.mark.parametrize(
    ("request_text", "nodes"),
    [
        ("rope_frequency.base:base=10000", {"q_rope", "k_rope", "k_cache", "attn"}),
        ("norm.epsilon:epsilon=0.1;nodes=ffn_norm;layer=2", {"ffn_act"}),
        ("cache.lost", {"probs"}),
    ],
)
def test_check_names_a_planted_fault(request_text, nodes, tiny_model):
    report = layerdiff.check(model=tiny_model("llama"), engine="builtin", fault=request_text, length=32)
    (finding,) = report.findings
    assert request_text.partition(":")[0] in [cause.id for cause in finding.causes]
    assert {name.rpartition(".")[2] for name in finding.nodes} <= nodes


def test_every_fault_that_can_be_planted_runs_as_replay_computes_it(tiny_model):
    model, run = layerdiff.load_model(tiny_model("qwen2")), Run.from_calls([IDS[:13], IDS[13:19], [7], [9]])
    planted = 0
    for fault in layerdiff.list_faults():
        try:
            faulty, _ = plant(model, fault.id)
        except layerdiff.InputError:
            continue
        planted += 1
        backend, _ = prepare(faulty, context=len(run), rows=13, threads=1)
        calls = zip(run.call_rows, run.as_calls(), strict=True)
        found = np.concatenate([backend.forward(rows[0], ids, 1).copy() for rows, ids in calls])
        ((_, expected),) = Evaluator(faulty.graph, model.store, run).values({"logits": run.last_rows})
        # A fault that rounds can turn a last bit's difference into one of its own steps.
        tolerance = 0.1 if fault.kind == "precision" else 1e-3
        size = np.nan_to_num(np.abs(expected), posinf=0).max()
        np.testing.assert_allclose(found, expected[0], atol=tolerance * size, err_msg=fault.id)
    assert planted > 50


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--fault", "norm.nonsense"], "layerdiff faults"),
        (["--fault", "norm.epsilon:size=2"], "epsilon="),
        (["--fault", "norm.epsilon:layer=4"], "0 to 3"),
        (["--fault", "position.other"], "no form to plant"),
        (["--context", "2"], "3 tokens"),
        (["--context", "0"], "--context"),
        (["--threads", "0"], "--threads"),
        (["--top-p", "1.5"], "0 to 1"),
        (["--temperature", "nan"], "--temperature"),
        (["--device", "abacus"], "cpu"),
        (["--prompt", "both"], "either"),
        (["--tokens", "512"], "vocabulary"),
    ],
)
def test_bad_input_is_refused(arguments, words, tiny_model, cli):
    outcome = cli("generate", "--model", tiny_model("llama"), "--tokens", "4,5,6", *arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err


def test_the_command_prints_text_and_a_fault_changes_it(tiny_model, cli):
    arguments = "generate", "--model", tiny_model("llama"), "--tokens", "4,5,6", "--context", "10", "--ignore-eos"
    healthy, faulty = cli(*arguments), cli(*arguments, "--fault", "position.zero")
    assert len(healthy.out.split()) == len(faulty.out.split()) == 8
    assert healthy.out != faulty.out
    assert "the end of the context" in healthy.err
    assert "Planted position.zero at q_rope, k_rope" in faulty.err
