"""The capture records what the model really computes, changes nothing, and leaves nothing behind."""

import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import layerdiff
from engines import gguf_files, tiny_models
from layerdiff import InputError, capture_model, read_trace
from layerdiff.capturing.transformers import stock

IDS = torch.randint(3, 512, (1, 29), generator=torch.Generator().manual_seed(0))


def load(folder, attention="eager", dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention, dtype=dtype)


def blamed(report):
    return {name.split(".")[-1] for finding in report.findings for name in finding.nodes}


def generate(model, **options):
    return model.generate(IDS, max_new_tokens=4, min_new_tokens=4, do_sample=False, pad_token_id=0, **options)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_every_node_is_captured_and_agrees(name, attention, tiny_model):
    report = layerdiff.check(model=tiny_model(name), engine="transformers", attention=attention)
    graph = layerdiff.load_model(tiny_model(name)).graph
    assert report.verdict == "agrees", report
    assert report.calls == [37, 19, *[1] * 8]
    assert {node.name: node.rows for node in report.nodes} == {
        node.name: 64 for node in graph if node.width or attention == "eager"
    }


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_logits_do_not_change_by_a_bit(name, attention, dtype, tiny_model, tmp_path):
    model = load(tiny_model(name), attention, dtype)
    with capture_model(model, tmp_path):
        captured = model(IDS).logits
    assert torch.equal(captured, model(IDS).logits)
    records = read_trace(tmp_path).records
    assert {record.type for record in records} == {dtype}
    assert torch.equal(torch.from_numpy(records[-1].load()), captured[0].float())


def test_everything_is_restored_even_after_an_error(tiny_model, tmp_path):
    model = load(tiny_model("llama"))
    cache = transformers.DynamicCache()
    model(IDS)
    model.model.layers[2].self_attn.o_proj.forward = lambda values: 1 / 0

    def state():
        hooks = [(len(each._forward_hooks), len(each._forward_pre_hooks), *vars(each)) for each in model.modules()]
        return hooks, [*vars(ALL_ATTENTION_FUNCTIONS)], "update" in vars(cache)

    before = state()
    with pytest.raises(ZeroDivisionError), capture_model(model, tmp_path):
        model.generate(IDS, max_new_tokens=1, past_key_values=cache)
    assert state() == before
    assert read_trace(tmp_path).records[-1].name == "layers.2.attn"


@pytest.mark.parametrize(
    ("options", "calls"),
    [({}, [29, 1, 1, 1]), ({"use_cache": False}, [32]), ({"cache_implementation": "static"}, [29, 1, 1, 1])],
)
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_generate(name, options, calls, tiny_model, tmp_path):
    model = load(tiny_model(name))
    with capture_model(model, tmp_path):
        ids = generate(model, **options)
    report = layerdiff.check(tmp_path, tiny_model(name))
    assert (report.verdict, report.calls, report.tokens) == ("agrees", calls, ids[0, :-1].tolist()), report
    assert len(report.nodes) == len(layerdiff.load_model(tiny_model(name)).graph.nodes)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", ["gemma3", "qwen3"])
def test_as_many_tokens_as_heads(name, count, tiny_model, tmp_path):
    model = load(tiny_model(name))
    with capture_model(model, tmp_path):
        model(IDS[:, :count])
    report = layerdiff.check(tmp_path, tiny_model(name))
    assert report.verdict == "agrees"
    assert len(report.nodes) == len(read_trace(tmp_path).records)


def copied_and_borrowed(model, folder, monkeypatch):
    """The records of one generation as a CPU keeps them and as a GPU does, each with the number of copies made."""
    clone, copies, results = torch.Tensor.clone, [], []
    monkeypatch.setattr(torch.Tensor, "clone", lambda *given, **options: copies.append(0) or clone(*given, **options))
    for costly in (False, True):
        monkeypatch.setattr(stock, "copies_are_costly", lambda layer, costly=costly: costly)
        copies.clear()
        with capture_model(model, folder), torch.inference_mode():
            generate(model)
        results.append(([(each.name, each.load().tobytes()) for each in read_trace(folder).records], len(copies)))
    return results


@pytest.mark.parametrize("name", ["gpt2", "mistral", "gemma3", "phi3", "qwen3_moe"])
def test_stock_layers_give_the_same_trace_with_fewer_copies(name, tiny_model, tmp_path, monkeypatch):
    (copied, many), (borrowed, few) = copied_and_borrowed(load(tiny_model(name), "sdpa"), tmp_path, monkeypatch)
    assert borrowed == copied
    assert few < 0.7 * many


def test_layers_that_only_look_stock_are_copied(tiny_model, tmp_path, monkeypatch):
    silu = torch.nn.functional.silu
    monkeypatch.setattr(torch.nn.functional, "silu", lambda values, inplace=False: silu(values, inplace=True))
    copied, borrowed = copied_and_borrowed(load(tiny_model("llama"), "sdpa"), tmp_path, monkeypatch)
    assert borrowed == copied


def test_chosen_logits_keep_their_positions(tiny_model, tmp_path):
    model = load(tiny_model("llama"))
    with capture_model(model, tmp_path):
        model(IDS, logits_to_keep=torch.tensor([3, 11]))
    assert read_trace(tmp_path).records[-1].positions == (3, 11)
    assert layerdiff.check(tmp_path, tiny_model("llama")).verdict == "agrees"


def test_another_model_in_the_process_is_not_recorded(tiny_model, tmp_path):
    model, other = load(tiny_model("llama")), load(tiny_model("qwen3"))
    with capture_model(model, tmp_path):
        model(IDS)
        other(IDS[:, :5])
    assert len(read_trace(tmp_path).records) == len(layerdiff.load_model(tiny_model("llama")).graph.nodes)


def test_autocast_is_declared(tiny_model, tmp_path):
    model = load(tiny_model("llama"), "sdpa")
    with capture_model(model, tmp_path), torch.autocast("cpu", torch.bfloat16):
        model(IDS)
    assert read_trace(tmp_path).metadata["precision"] == "bfloat16"
    assert layerdiff.check(tmp_path, tiny_model("llama")).verdict == "agrees"


def test_a_gguf_file_runs(tiny_model, tmp_path):
    path = gguf_files.convert(tiny_model("llama"), tmp_path / "model.gguf")
    report = layerdiff.check(model=path, engine="transformers", dtype="float32", length=12)
    assert report.verdict == "agrees", report


def tile_heads(patch):
    patch.setattr(modeling_llama, "repeat_kv", lambda values, times: values.repeat(1, times, 1, 1))


def turn_backwards(patch):
    rotate = modeling_llama.rotate_half
    patch.setattr(modeling_llama, "rotate_half", lambda values: -rotate(values))


def narrow_the_mask(patch, hide=lambda scores, hidden: scores.masked_fill_(hidden, -torch.inf)):
    def attend(module, query, key, value, attention_mask, scaling, **options):
        key, value = (each.repeat_interleave(2, 1) for each in (key, value))
        scores = query @ key.mT * scaling
        distance = torch.arange(key.shape[2])[-query.shape[2] :, None] - torch.arange(key.shape[2])
        weights = hide(scores, (distance < 0) | (distance > 7)).softmax(-1)
        return (weights @ value).transpose(1, 2), weights

    patch.setattr(modeling_llama, "eager_attention_forward", attend)


def narrow_the_mask_by_choosing(patch):
    narrow_the_mask(patch, lambda scores, hidden: torch.where(~hidden, scores, -1e9))


def spoil_cached_keys(patch):
    update = transformers.DynamicCache.update
    patch.setattr(
        transformers.DynamicCache, "update", lambda self, keys, *rest, **named: update(self, keys / 2, *rest, **named)
    )


def forget_the_cache_length(patch):
    forward = modeling_llama.LlamaRotaryEmbedding.forward
    patch.setattr(
        modeling_llama.LlamaRotaryEmbedding,
        "forward",
        lambda self, values, position_ids: forward(self, values, position_ids - position_ids[0, 0]),
    )


@pytest.mark.parametrize(
    ("plant", "roles"),
    [
        (tile_heads, {"scores", "attn"}),
        (turn_backwards, {"q_rope", "k_rope"}),
        (narrow_the_mask, {"probs"}),
        (narrow_the_mask_by_choosing, {"probs"}),
        (spoil_cached_keys, {"k_cache"}),
        (forget_the_cache_length, {"q_rope", "k_rope"}),
    ],
)
def test_patched_functions_are_what_is_recorded(plant, roles, tiny_model, monkeypatch):
    plant(monkeypatch)
    assert blamed(layerdiff.check(model=tiny_model("llama"), engine="transformers", attention="eager")) == roles


def test_edited_modules_are_what_is_recorded(tiny_model, tmp_path):
    model = load(tiny_model("llama"))
    first, second = model.model.layers[:2]
    first.post_attention_layernorm = first.input_layernorm
    second.mlp.up_proj.register_forward_hook(lambda module, given, output: output * 1.5)
    with capture_model(model, tmp_path):
        model(IDS)
    report = layerdiff.check(tmp_path, tiny_model("llama"))
    assert [finding.nodes for finding in report.findings] == [["layers.0.ffn_norm"], ["layers.1.ffn_up"]]


def test_a_crash_keeps_what_came_before(tiny_model, monkeypatch, cli, tmp_path):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, values: 1 / 0)
    done = cli("capture", "--engine", "transformers", "--model", tiny_model("llama"), "-o", tmp_path)
    assert (done.status, "ZeroDivisionError" in done.err) == (3, True)
    assert read_trace(tmp_path).records[-1].name == "layers.0.ffn_norm"
    assert cli("check", "--engine", "transformers", "--model", tiny_model("llama")).status == 3


def cut_the_cache(model):
    cache = transformers.DynamicCache()
    ids = generate(model, past_key_values=cache)
    cache.crop(-2)
    model.generate(ids, max_new_tokens=1, past_key_values=cache)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(IDS, num_beams=3, max_new_tokens=6), "beam search"),
        (lambda model: model(inputs_embeds=torch.zeros(1, 3, 128)), "no input_ids"),
        (cut_the_cache, "filled or cut"),
    ],
)
def test_what_a_trace_cannot_hold_is_refused(call, message, tiny_model, tmp_path):
    model = load(tiny_model("llama"))
    with pytest.raises(InputError, match=message), capture_model(model, tmp_path):
        call(model)


def test_other_objects_are_refused(tmp_path):
    with pytest.raises(InputError, match="Recorder"), capture_model(torch.nn.Linear(2, 2), tmp_path):
        pass
