"""Several sequences in one trace. The engine is transformers, run well and badly."""

import functools

import numpy as np
import pytest
import torch
import transformers

import layerdiff
from engines.plain_engine import Engine, thin, varied_calls
from engines.planted import FAULTS
from layerdiff.errors import InputError

LENGTHS = (12, 7, 4)
STEPS = 3
IDS = np.random.default_rng(5).integers(3, 512, (len(LENGTHS), max(LENGTHS) + STEPS))


@pytest.fixture(scope="module")
def network(tiny_model):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return functools.cache(lambda name, **options: load(tiny_model(name), attn_implementation="eager", **options))


def padded(side):
    """Ids and mask of the prompts and the decode steps after them."""
    mask = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    mask = np.hstack([mask[:, ::-1] if side == "left" else mask, np.ones((len(LENGTHS), STEPS), bool)])
    return torch.tensor(np.where(mask, IDS, 2)), torch.tensor(mask).long()


def run_batch(model, path, side="left", masks=True, counts=True):
    ids, mask = padded(side)
    positions, cache = (mask.cumsum(1) - 1).clamp(0), transformers.DynamicCache(config=model.config)
    with layerdiff.capture_model(model, path), torch.no_grad():
        for start, stop in [(0, max(LENGTHS)), *((each, each + 1) for each in range(max(LENGTHS), ids.shape[1]))]:
            options = {"attention_mask": mask[:, :stop]} if masks else {}
            options |= {"position_ids": positions[:, start:stop]} if counts else {}
            model(ids[:, start:stop], cache=cache, **options)
    return path


def as_arrays(path, wanted=lambda name: True):
    """What hooks would put in an .npz: `[batch, tokens, width]`, with no mask."""
    pieces = {}
    for record in layerdiff.read_trace(path).records:
        if record.name == "tokens" or (wanted(record.name) and "float" in record.type):
            pieces.setdefault(record.name, []).append(record.load())
    arrays = {
        name: np.concatenate([each.reshape(len(LENGTHS), -1, each.shape[-1]) for each in parts], axis=1)
        for name, parts in pieces.items()
        if name != "tokens" and not name.endswith(("scores", "probs"))
    }
    return arrays | {"tokens": np.hstack(pieces["tokens"]), "steps": np.array([0] * max(LENGTHS) + [1, 2, 3])}


def layer_outputs(name):
    return name.endswith(".out")


def causes(report):
    return [([cause.id for cause in each.proven], each.scope.sequences) for each in report.findings]


def assert_every_token_agrees(report, node="layers.3.out"):
    assert report.verdict == "agrees", report
    assert {each.rows for each in report.nodes if each.name == node} == {sum(LENGTHS) + STEPS * len(LENGTHS)}


@pytest.mark.parametrize(("name", "side"), [("llama", "left"), ("gpt2", "left"), ("qwen3", "right")])
def test_a_healthy_batch_agrees_with_and_without_its_mask(tiny_model, network, tmp_path, name, side):
    trace = run_batch(network(name, dtype=torch.bfloat16), tmp_path / "trace", side)
    report = layerdiff.check(trace, tiny_model(name))
    assert_every_token_agrees(report, "layers.3.probs")
    assert not [gap for gap in report.gaps if "batching" in gap or "Left out" in gap]
    arrays = as_arrays(trace, layer_outputs)
    arrays["layers.3.out"][padded(side)[1] == 0] = np.nan
    assert_every_token_agrees(layerdiff.check(arrays, tiny_model(name)))


def test_generate_is_captured(tiny_model, network, tmp_path):
    (ids, mask), model = (each[:, :-STEPS] for each in padded("left")), network("llama")
    with layerdiff.capture_model(model, tmp_path / "trace"):
        model.generate(ids, attention_mask=mask, max_new_tokens=STEPS + 1, do_sample=False, pad_token_id=2)
    assert_every_token_agrees(layerdiff.check(tmp_path / "trace", tiny_model("llama")))


def test_rope_shifted_by_left_padding_is_right(tiny_model, network, tmp_path):
    report = layerdiff.check(run_batch(network("llama"), tmp_path / "trace", counts=False), tiny_model("llama"))
    assert_every_token_agrees(report)
    assert [note for note in report.notes if note.startswith("Sequences 1-2: RoPE's positions count from")]


@pytest.mark.parametrize(("name", "side"), [("gpt2", "left"), ("llama", "right")])
def test_positions_that_count_padding_are_named(tiny_model, network, tmp_path, name, side):
    report = layerdiff.check(run_batch(network(name), tmp_path / "trace", side, counts=False), tiny_model(name))
    assert causes(report) == [(["position.padding"], [1, 2])]


@pytest.mark.parametrize(("counts", "wanted"), [(True, None), (False, layer_outputs)])
def test_attended_padding_is_named(tiny_model, network, tmp_path, counts, wanted):
    trace = run_batch(network("llama"), tmp_path / "trace", masks=False, counts=counts)
    report = layerdiff.check(as_arrays(trace, wanted) if wanted else trace, tiny_model("llama"))
    assert causes(report) == [(["mask.padding"], [1, 2])]
    assert "the padded ones" in report.findings[0].scope.text


@pytest.mark.parametrize("masks", [True, False])
def test_a_shifted_batch_under_opaque_names(tiny_model, network, tmp_path, masks):
    arrays = as_arrays(run_batch(network("llama"), tmp_path / "trace", masks=masks, counts=False))
    arrays["mask"] = padded("left")[1].numpy()
    report = layerdiff.check({f"t{index}": values for index, values in enumerate(arrays.values())}, tiny_model("llama"))
    assert causes(report) == ([] if masks else [(["mask.padding"], [1, 2])])
    if masks:
        assert_every_token_agrees(report, "layers.3.q_rope")


def test_another_sequences_cache_is_named(tiny_model, network, tmp_path):
    def share(cache):
        for layer in cache.layers:
            layer.keys[1], layer.values[1] = layer.keys[0], layer.values[0]

    model = network("llama")
    handle = model.model.layers[-1].register_forward_hook(
        lambda _, given, options, output: share(options["cache"]), with_kwargs=True
    )
    try:
        report = layerdiff.check(run_batch(model, tmp_path / "trace"), tiny_model("llama"))
    finally:
        handle.remove()
    assert causes(report) == [(["cache.other_sequence"], [1])]
    assert report.findings[0].causes[0].params == {"sequence": 0, "rows": "past"}


@pytest.mark.parametrize("separated", [True, False])
def test_packed_sequences_must_not_see_each_other(tiny_model, network, tmp_path, separated):
    ids = torch.tensor(np.concatenate([row[:length] for row, length in zip(IDS, LENGTHS, strict=True)]))[None]
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    model = network("llama")
    with layerdiff.capture_model(model, tmp_path / "trace"), torch.no_grad():
        model(ids, position_ids=positions, use_cache=not separated)  # with a cache, it ignores the boundaries
    report = layerdiff.check(tmp_path / "trace", tiny_model("llama"))
    assert causes(report) == ([] if separated else [(["mask.other_sequence"], [1, 2])])
    assert "23 tokens in 3 sequences" in report.summary


@pytest.fixture(scope="module")
def faulty_dumps(tiny_model):
    engine = Engine(tiny_model("llama"), faults=[FAULTS["score_scale_7_percent"]])
    return [engine.run(varied_calls(512, seed, (length, 1))) for seed, length in enumerate(LENGTHS)]


@pytest.mark.parametrize("form", ["arrays", "packed calls", "calls of one sequence", "records of one sequence"])
def test_one_fault_in_all_sequences_is_one_finding(tiny_model, faulty_dumps, tmp_path, form):
    dumps = [thin(dump, "layers") for dump in faulty_dumps]
    joined = {name: np.concatenate([dump[name] for dump in dumps]) for name in dumps[0] if name != "logits"}
    owners, names = np.repeat(range(3), np.add(LENGTHS, 1)), [name for name in joined if layer_outputs(name)]
    with layerdiff.Recorder(tmp_path / "trace") as recorder:
        for step in (0, 1):
            now = joined["steps"] == step
            if form != "calls of one sequence":
                recorder.begin_call(joined["tokens"][now], sequences=owners[now] if form == "packed calls" else None)
            for name in names * (form == "packed calls"):
                recorder.record(name, joined[name][now])
            for sequence, dump in enumerate(dumps * form.endswith("one sequence")):
                rows = np.flatnonzero(dump["steps"] == step)
                if form == "calls of one sequence":
                    recorder.begin_call(dump["tokens"][rows])
                for name in names:
                    recorder.record(name, dump[name][rows], positions=rows, sequence=sequence)
    trace = joined | {"sequence": owners} if form == "arrays" else tmp_path / "trace"
    report = layerdiff.check(trace, tiny_model("llama"))
    assert causes(report) == [(["scale.constant"], None)]
    assert "26 tokens in 3 sequences" in report.summary


def test_each_way_to_lay_out_a_call(tiny_model, tmp_path):
    """The prompts have 5 and 3 tokens, and are padded on the left. Two decode steps follow."""
    engine = Engine(tiny_model("llama"))
    dumps = [engine.run(varied_calls(512, seed, (length, 1, 1))) for seed, length in enumerate((5, 3))]

    def stacked(name):
        rows = np.stack([np.insert(dump[name], [0] * (7 - len(dump[name])), 0, axis=0) for dump in dumps])
        return rows.reshape(2, 7, -1, 32) if name.endswith(("q", "_cache")) else rows

    with layerdiff.Recorder(tmp_path / "trace") as recorder:
        for start, stop in ((0, 5), (5, 6), (6, 7)):
            recorder.begin_call(stacked("tokens")[:, start:stop], mask=np.arange(stop) >= np.array([[0], [2]]))
            records = {
                "layers.0.attn_norm": lambda rows, start=start: rows[:, start:].swapaxes(0, 1),
                "layers.0.q": lambda rows, start=start: rows[:, start:].swapaxes(1, 2),
                "layers.0.k_cache": lambda rows: rows.swapaxes(1, 2),
                "layers.0.v_cache": lambda rows: rows,
                "layers.1.k_cache": lambda rows: np.pad(rows, [(0, 0), (0, 11), (0, 0), (0, 0)]).swapaxes(1, 2),
                "layers.1.out": lambda rows, start=start: np.concatenate(rows[:, start:]),
                "logits": lambda rows: rows[:, -1],
            }
            for name, lay_out in records.items():
                recorder.record(name, lay_out(stacked(name)[:, :stop]))
    report = layerdiff.check(tmp_path / "trace", tiny_model("llama"))
    assert report.verdict == "agrees", report
    assert {node.name: node.rows for node in report.nodes} == dict.fromkeys(records, 12) | {"logits": 6}


def test_a_causal_mask_does_not_make_a_batch(tiny_model):
    dump = thin(Engine(tiny_model("llama")).run([[9, 8, 7, 6]]), "layers")
    extras = {"attn_mask": np.triu(np.full((4, 4), -np.inf), 1), "position_ids": np.arange(4)[None]}
    report = layerdiff.check(dump | extras, tiny_model("llama"))
    assert (report.verdict, report.summary.endswith("· 4 tokens")) == ("agrees", True)


def test_a_first_token_that_looks_like_padding_is_told_by_value(tiny_model):
    engine = Engine(tiny_model("llama"))
    dumps = [thin(engine.run([ids]), "layers") for ids in ([9, 8, 7, 6, 5], [2, 8, 7, 6, 5], [7, 7, 7, 6, 5])]
    report = layerdiff.check({name: np.stack([dump[name] for dump in dumps]) for name in dumps[0]}, tiny_model("llama"))
    assert (report.verdict, "15 tokens in 3" in report.summary) == ("agrees", True)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"attention_mask": np.zeros((2, 4))}, "only padding"),
        ({"attention_mask": np.ones((3, 3))}, "one value for each token"),
        ({"sequence": np.full((2, 4), 0.5)}, "whole numbers"),
        ({"embed": np.zeros((4, 128), np.float32)}, r"embed is \[4, 128\]"),
    ],
)
def test_a_batch_that_makes_no_sense_is_refused(tiny_model, arrays, cause):
    sound = {"tokens": IDS[:2, :4], "embed": np.zeros((2, 4, 128), np.float32)}
    with pytest.raises(InputError, match=cause):
        layerdiff.check(sound | arrays, tiny_model("llama"))
