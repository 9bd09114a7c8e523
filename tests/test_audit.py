"""`layerdiff audit`, on conversions by the tests' own converter."""

import functools
import json
import re
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import layerdiff
from engines import gguf_files, tiny_models
from engines.gguf_edits import MISTAKES, edited
from engines.tiny_tokenizer import TEMPLATE, with_tokenizer
from layerdiff.analysis.audit.tensor_causes import explain_tensor
from layerdiff.analysis.audit.tensors import compare_tensor
from layerdiff.errors import InputError

DOWN, UP, NORM = (
    f"model.layers.1.{name}.weight" for name in ("mlp.down_proj", "mlp.up_proj", "post_attention_layernorm")
)
BIAS = "model.layers.1.self_attn.v_proj.bias"


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    def folder(name):
        return with_tokenizer(tiny_model(name), tmp_path_factory.mktemp(name)) if name == "llama" else tiny_model(name)

    return functools.cache(folder)


@pytest.fixture
def audit_changed(original, tmp_path):
    """Audits a copy of a model, changed in its tensors or JSON files and then perhaps converted."""

    def run(name, type_name=None, tensors=None, **files):
        folder = shutil.copytree(original(name), tmp_path / "copy")
        if tensors:
            values = load_file(folder / "model.safetensors")
            tensors(values)
            save_file({key: np.ascontiguousarray(each) for key, each in values.items()}, folder / "model.safetensors")
        for stem, change in files.items():
            content = json.loads((folder / f"{stem}.json").read_text())
            content.update(change) if isinstance(change, dict) else change(content)
            (folder / f"{stem}.json").write_text(json.dumps(content))
        converted = gguf_files.convert(folder, tmp_path / "copy.gguf", type_name) if type_name else folder
        return layerdiff.audit(converted, original(name))

    return run


def proven(report):
    assert {finding.source for finding in report.findings} <= {"file"}
    return [[cause.id for cause in finding.causes if cause.status == "reproduced"] for finding in report.findings]


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q4_0"])
@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_a_healthy_conversion_agrees_in_both_directions(original, tmp_path, name, type_name):
    converted = gguf_files.convert(original(name), tmp_path / "model.gguf", type_name)
    for report in (layerdiff.audit(converted, original(name)), layerdiff.audit(original(name), converted)):
        assert report.verdict == "agrees", report
        assert bool(report.gaps) == (name != "llama")  # the others have no tokenizer


def test_the_cost_is_the_divergence_that_transformers_measures(original, tmp_path):
    import torch
    import transformers

    folder, tokens = original("qwen2"), list(range(3, 43))
    report = layerdiff.audit(gguf_files.convert(folder, tmp_path / "model.gguf", "Q4_0"), folder, tokens=tokens)
    network, kind = transformers.AutoModelForCausalLM.from_pretrained(folder), gguf.GGMLQuantizationType.Q4_0
    with torch.no_grad():
        before = network(torch.tensor([tokens])).logits[0].log_softmax(-1)
        for weight in (each for each in network.parameters() if each.ndim == 2):
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
        after = network(torch.tensor([tokens])).logits[0].log_softmax(-1)
    divergence, agreement = re.search(r"KL divergence (\S+) .* (\d+)% of 40", report.notes[0]).groups()
    assert float(divergence) == pytest.approx((before.exp() * (before - after)).sum(-1).mean().item(), rel=0.05)
    assert int(agreement) == pytest.approx(100 * (before.argmax(-1) == after.argmax(-1)).float().mean().item(), abs=1)
    assert "(Q4_0)" in report.notes[1]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_converters_mistake_is_named(original, tmp_path, mistake):
    healthy = gguf_files.convert(original("llama"), tmp_path / "healthy.gguf", "F16")
    change, kind = MISTAKES[mistake]
    with edited(healthy, tmp_path / "wrong.gguf") as edit:
        change(edit)
    ((identifier,),) = proven(layerdiff.audit(tmp_path / "wrong.gguf", original("llama")))
    assert identifier.startswith(f"{kind}.")


def changing(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


def swapping(first, second):
    return lambda tensors: tensors.update({first: tensors[second], second: tensors[first]})


@pytest.mark.parametrize("type_name", [None, "Q4_0"])
@pytest.mark.parametrize(
    ("change", "identifier", "nodes"),
    [
        (changing(DOWN, np.transpose), "weight_layout.transposed", ["ffn_out"]),
        (changing(DOWN, lambda values: values.T.reshape(values.shape)), "weight_layout.transposed", ["ffn_out"]),
        (changing(DOWN, lambda values: values.reshape(values.shape[::-1])), "weight_layout.shape", ["ffn_out"]),
        (changing(DOWN, lambda values: values[:-1]), "weight_layout.shape", ["ffn_out"]),
        (changing(DOWN, lambda values: np.roll(values, 1, 0)), "weight_layout.rows", ["ffn_out"]),
        (changing(DOWN, lambda values: values[:, ::-1]), "weight_layout.columns", ["ffn_out"]),
        (changing(DOWN, lambda values: values * 1.07), "scale.constant", ["ffn_out"]),
        (changing(NORM, lambda values: values + 1), "norm.weight_offset", ["ffn_norm"]),
        (changing(BIAS, np.zeros_like), "bias.missing", ["v"]),
        (lambda tensors: tensors.pop(BIAS), "bias.missing", ["v"]),
        (lambda tensors: tensors.pop(DOWN), "weight_source.missing", ["ffn_out"]),
        (swapping(UP, UP.replace("up", "gate")), "weight_source.other_tensor", ["ffn_gate", "ffn_up"]),
    ],
)
def test_a_wrong_tensor_is_named(audit_changed, type_name, change, identifier, nodes):
    report = audit_changed("qwen2", type_name, change)
    assert proven(report) == [[identifier]]
    assert report.findings[0].nodes == [f"layers.1.{role}" for role in nodes]


@pytest.mark.parametrize("change", [lambda values: values[:0], lambda values: np.array(1, np.float32)])
def test_a_tensor_with_no_values_or_no_axes_is_misshapen(original, tmp_path, change):
    folder = shutil.copytree(original("llama"), tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    changed = {name: change(tensors[name]) for name in (DOWN, NORM, "model.embed_tokens.weight")}
    save_file(tensors | changed, folder / "model.safetensors")
    (finding,) = layerdiff.audit(folder, original("llama")).findings
    assert (finding.causes[0].id, set(finding.causes[0].params["tensors"])) == ("weight_layout.shape", set(changed))


def test_a_transposed_fused_weight_is_named(audit_changed):
    report = audit_changed("gpt2", "F16", changing("transformer.h.0.attn.c_attn.weight", np.transpose))
    assert proven(report) == [["weight_layout.transposed"]]


def test_damage_that_nothing_explains_gets_no_cause(audit_changed):
    def damage(tensors):
        tensors[DOWN][40:42] = 0

    (finding,) = audit_changed("qwen2", "Q4_0", damage).findings
    assert not finding.causes
    assert finding.shape == "2 of 128 rows are zero, the first 40 and the last 41"


def test_another_fine_tune_is_one_finding_that_doubts_the_original(audit_changed):
    def tune(tensors):
        for values in tensors.values():
            values *= np.random.default_rng(0).normal(1, 0.05, values.shape)

    (finding,) = audit_changed("qwen2", "F16", tune).findings
    assert (finding.causes, "--original" in finding.next_step) == ([], True)


def test_an_overflow_of_float16_is_named(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "large")
    tensors = load_file(folder / "model.safetensors")
    tensors[DOWN][3, 5] = -1e5
    save_file(tensors, folder / "model.safetensors")
    with np.errstate(over="ignore"):
        converted = gguf_files.convert(folder, tmp_path / "model.gguf", "F16")
    assert proven(layerdiff.audit(converted, folder)) == [["precision.overflow"]]


def test_a_dropped_head_is_named(audit_changed):
    report = audit_changed("qwen2", "F16", lambda tensors: tensors.pop("lm_head.weight"))
    assert proven(report) == [["weight_source.tied_head"]]


def test_an_extra_tensor_is_named(audit_changed):
    report = audit_changed("qwen2", None, lambda tensors: tensors.update(stray=tensors[NORM]))
    assert proven(report) == [["weight_source.extra"]]


@pytest.mark.parametrize(("rows", "expected"), [(640, []), (500, []), (480, [["weight_layout.shape"]])])
def test_only_the_padding_of_a_vocabulary_may_change(audit_changed, rows, expected):
    resize = changing("model.embed_tokens.weight", lambda values: np.resize(values, (rows, values.shape[1])))
    assert proven(audit_changed("llama", None, resize, config={"vocab_size": rows})) == expected


def test_a_tied_head_may_be_written_out(audit_changed):
    report = audit_changed(
        "llama", "Q8_0", lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]})
    )
    assert report.verdict == "agrees", report


@pytest.mark.parametrize(
    ("name", "config", "identifier"),
    [
        ("llama3", {"rope_parameters": {"rope_theta": 5e5}}, "rope_frequency.scaling_ignored"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "rope_theta": 1e5}}, "rope_frequency.scaling"),
        ("llama", {"hidden_act": "gelu"}, "activation.other"),
        ("llama", {"num_hidden_layers": 3}, "missing_or_extra_op.layers"),
        ("llama", {"intermediate_size": 128}, "weight_layout.width"),
        ("llama", {"num_key_value_heads": 4}, "head_mapping.other"),
        ("mistral", {"sliding_window": None}, "mask.window"),
        (
            "qwen3",
            {"model_type": "llama", "layer_types": None, "max_window_layers": None},
            "missing_or_extra_op.skipped",
        ),
        ("gpt2", {"layer_norm_epsilon": 1e-6}, "norm.epsilon"),
        ("gpt2", {"scale_attn_weights": False}, "scale.constant"),
    ],
)
def test_a_wrong_setting_is_named(audit_changed, name, config, identifier):
    assert proven(audit_changed(name, config=config)) == [[identifier]]


def test_settings_that_change_no_maths_are_no_finding(audit_changed):
    assert audit_changed("llama", config={"max_position_embeddings": 999, "use_cache": False}).verdict == "agrees"


def swap_two_tokens(content):
    swapping("a", "b")(content["model"]["vocab"])


@pytest.mark.parametrize(
    ("files", "identifier"),
    [
        ({"tokenizer": swap_two_tokens}, "tokens.vocabulary"),
        ({"tokenizer": lambda content: content["model"]["merges"].reverse()}, "tokens.merges"),
        ({"tokenizer": lambda content: content["added_tokens"].pop(0)}, "tokens.special_split"),
        ({"tokenizer_config": {"eos_token": "<|pad|>"}}, "tokens.eos_id"),
        ({"tokenizer_config": {"add_bos_token": True}}, "tokens.bos_unwanted"),
        ({"tokenizer_config": {"chat_template": None}}, "tokens.template"),
        ({"tokenizer_config": {"chat_template": TEMPLATE.replace("<|end|>", "")}}, "tokens.template"),
    ],
)
@pytest.mark.parametrize("type_name", [None, "F16"])
def test_a_wrong_tokenizer_is_named(audit_changed, type_name, files, identifier):
    assert proven(audit_changed("llama", type_name, **files)) == [[identifier]]


def test_a_template_may_be_written_in_other_words(audit_changed):
    report = audit_changed("llama", tokenizer_config={"chat_template": TEMPLATE.replace("['role']", ".role")})
    assert report.verdict == "agrees"
    assert "chat template" in report.gaps[0]


def test_a_wrong_pre_tokeniser_shows_in_the_ids_of_hard_strings(original, tmp_path):
    healthy = gguf_files.convert(original("llama"), tmp_path / "healthy.gguf", "F16")
    with edited(healthy, tmp_path / "wrong.gguf") as edit:
        edit.value("tokenizer.ggml.pre")[:] = list(b"llama3")
    assert proven(layerdiff.audit(tmp_path / "wrong.gguf", original("llama"))) == [["tokens.boundaries"]]


def test_bos_is_compared_even_if_the_tokenizer_cannot_be_rebuilt(original, tmp_path):
    healthy = gguf_files.convert(original("llama"), tmp_path / "healthy.gguf", "F16")
    with edited(healthy, tmp_path / "wrong.gguf") as edit:
        edit.value("tokenizer.ggml.pre")[:] = list(b"future")
        MISTAKES["bos"][0](edit)
    report = layerdiff.audit(tmp_path / "wrong.gguf", original("llama"))
    assert proven(report) == [["tokens.bos_unwanted"]]
    assert report.gaps[0].startswith("The ids of text:")


def test_a_file_that_is_being_written_again_is_bad_input(original, tmp_path):
    path = gguf_files.convert(original("llama"), tmp_path / "model.gguf", "F16")
    store = layerdiff.load_model(path).store
    path.write_bytes(b"GGUF")
    with pytest.raises(InputError, match="cut short while it was read"):
        store.read("token_embd.weight")


def test_an_unrelated_model_is_bad_input(original):
    with pytest.raises(InputError, match="not a conversion"):
        layerdiff.audit(original("mistral"), original("llama"))


def test_the_command_reports_and_sets_its_status(cli, original, tmp_path):
    healthy = gguf_files.convert(original("llama"), tmp_path / "healthy.gguf", "Q8_0")
    with edited(healthy, tmp_path / "wrong.gguf") as edit:
        MISTAKES["rope-base"][0](edit)
    source = ["--original", original("llama")]
    assert cli("audit", healthy, *source).status == 0
    assert cli("audit", tmp_path / "none.gguf", *source).status == 2
    outcome = cli("audit", tmp_path / "wrong.gguf", *source, "--report", tmp_path / "report.json")
    assert outcome.status == 1
    assert "set llama.rope.freq_base to 100000" in outcome.out
    assert json.loads((tmp_path / "report.json").read_text())["findings"][0]["causes"][0]["params"]["base"] == 1e4


@pytest.mark.parametrize("type_name", ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "TQ2_0", "F16", "BF16"])
def test_outliers_and_tiny_rows_cost_no_more_than_their_type_allows(type_name):
    kind, generator = gguf.GGMLQuantizationType[type_name], np.random.default_rng(0)
    values = generator.standard_t(3, (64, 512)).astype(np.float32) * np.logspace(-9, 0, 64, dtype=np.float32)[:, None]
    if type_name == "TQ2_0":
        values = np.sign(values)  # it is for ternary models
    stored = gguf.dequantize(gguf.quantize(values, kind), kind)
    types = [{"F16": "float16", "BF16": "bfloat16"}.get(type_name, type_name)]
    assert compare_tensor(stored, values, types).agrees
    assert not compare_tensor(np.zeros_like(stored), values, types).agrees


def test_an_importance_matrix_may_clip_an_outlier_but_not_enlarge_it():
    kind, values = gguf.GGMLQuantizationType.Q5_0, np.random.default_rng(0).normal(size=(64, 512)).astype(np.float32)
    stored = gguf.dequantize(gguf.quantize(values, kind), kind)
    values[7, 100] = 25
    for outlier, agrees in ((15, True), (35, False), (-15, False)):
        stored[7, 100] = outlier
        assert compare_tensor(stored, values, ["Q5_0"]).agrees == agrees


def test_the_first_printed_values_of_a_weight_are_enough():
    values = np.random.default_rng(0).normal(size=(48, 32)).astype(np.float32)
    assert compare_tensor(values[0, :10].round(4), values, step=1e-4).agrees
    assert explain_tensor(values[:10, 0].round(4), values, step=1e-4).id == "weight_layout.transposed"
