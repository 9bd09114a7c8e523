"""Faults of the capture, which must never be claimed of an engine's own faults, and the records beside the nodes."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import layerdiff
from engines.plain_engine import CONVENTIONS, HEALTHY, Engine, thin, varied_calls
from engines.planted import FAULTS, ORCH_FAULTS
from engines.rotary import neighbour_order
from engines.rounding import round_to
from engines.tiny_models import OVERFLOWING
from layerdiff.analysis.binding import bind
from layerdiff.analysis.side_checks.screening import screen

CALLS = varied_calls(512, lengths=(9, 1, 1))


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("qwen2")


@pytest.fixture(scope="module")
def healthy(folder):
    return Engine(folder).run(CALLS)


def screened(dump, model):
    return screen(bind(layerdiff.read_trace(dump), model), model)


def only_cause(report):
    (finding,) = report.findings
    return finding.source, finding.causes[0].id


def test_no_planted_fault_is_blamed_on_the_capture(tiny_model):
    folders = [tiny_model(name) for name in ("qwen2", "gpt2", "qwen3", "mistral", "llama3", "llama", OVERFLOWING)]
    models = {folder: layerdiff.load_model(folder) for folder in folders}
    tried = 0
    for faults in [*([fault] for fault in FAULTS.values()), ORCH_FAULTS]:
        folder = next((each for each in folders if all(fault.applies(each) for fault in faults)), None)
        if folder:
            tried += 1
            dump = Engine(folder, faults=faults).run(varied_calls(512, lengths=(37, 19, 1, 1)))
            for density in ("full", "layers"):
                assert not screened(thin(dump, density), models[folder]).findings, (faults[0].name, density)
    assert tried > 140


@pytest.mark.parametrize("lengths", [(1,), (9, 1, 1)])
def test_no_healthy_engine_is(tiny_model, lengths):
    for name in ("qwen2", "gpt2"):
        model = layerdiff.load_model(tiny_model(name))
        styles = [{"rounding": each} for each in HEALTHY.values()] + [{"conventions": c} for c in CONVENTIONS.values()]
        for style in styles:
            dump = Engine(tiny_model(name), **style).run(varied_calls(512, lengths=lengths))
            assert not screened(dump, model).findings, style


def test_an_output_that_is_stale_in_the_engine_is_not_an_alias(folder):
    class Stale(Engine):
        def keep(self, role, values):
            return super().keep(role, self.buffers[role] if role == "ffn_out" and self.layer else values)

    dump = Stale(folder).run(CALLS)
    assert np.array_equal(dump["layers.0.ffn_out"], dump["layers.3.ffn_out"])
    assert not screened(dump, layerdiff.load_model(folder)).findings
    assert {finding.source for finding in layerdiff.diff(dump, Engine(folder).run(CALLS)).findings} == {"engine"}


@pytest.mark.parametrize("roles", [("out",), ("ffn_out",), ("attn_norm", "q", "k", "v", "k_cache", "probs", "out")])
def test_buffers_that_were_read_after_their_reuse(folder, healthy, roles):
    dump = healthy | {f"layers.{n}.{role}": healthy[f"layers.3.{role}"] for n in range(3) for role in roles}
    assert only_cause(layerdiff.check(dump, folder)) == ("capture", "capture.aliased")
    assert only_cause(layerdiff.diff(dump, healthy)) == ("capture", "capture.aliased")


def test_a_tensor_that_was_read_after_an_operation_in_place(folder, healthy):
    report = layerdiff.check(healthy | {f"layers.{n}.q": healthy[f"layers.{n}.q_rope"] for n in range(4)}, folder)
    assert only_cause(report) == ("capture", "capture.aliased")
    assert report.findings[0].nodes == [f"layers.{n}.q" for n in range(4)]


def test_a_stream_that_comes_back_needs_no_replay_to_fit(folder, cli, tmp_path):
    first, second = np.random.default_rng(0).normal(size=(2, 16)).round(3).tolist()
    rows = {"C0": first, "C1": second, "layers.1.out": first, "layers.2.out": second, "C23": first}
    log = tmp_path / "log"
    log.write_text(
        "".join(json.dumps({"chk": k, "tok": 0, "dtype": "f16", "values": v}) + "\n" for k, v in rows.items())
    )
    assert only_cause(layerdiff.check(log, folder, tokens=[7])) == ("capture", "capture.aliased")
    assert "C0 = layers.1.out = C23; C1 = layers.2.out" in cli("show", log).out


def with_pointers(values):
    spoilt = values.copy()
    spoilt[:, :4].view(np.uint64)[:] = 0x55D0C735F6A0 + 0x40 * np.arange(2 * len(values)).reshape(-1, 2)
    return spoilt


def as_halves(values, type_name="float16"):
    halves = (
        values.astype(np.float16) if type_name == "float16" else round_to(values, type_name).view(np.uint16)[..., 1::2]
    )
    return np.frombuffer(halves.tobytes().ljust(values.nbytes, b"\0"), np.float32).reshape(values.shape)


def as_garbage(values):
    return np.frombuffer(np.random.default_rng(0).bytes(values.nbytes), np.float32).reshape(values.shape)


SPOILERS = {"pointers": with_pointers, "halves_as_floats": as_halves, "garbage": as_garbage}


@pytest.mark.parametrize("kind", SPOILERS)
def test_a_spoilt_dump_of_a_healthy_engine(folder, healthy, kind):
    dump = healthy | {"layers.1.ffn_out": SPOILERS[kind](healthy["layers.1.ffn_out"])}
    report = layerdiff.check(dump, folder)
    assert only_cause(report) == ("capture", f"capture.{kind}") and report.findings[0].nodes == ["layers.1.ffn_out"]


@pytest.mark.parametrize("kind", SPOILERS)
def test_the_same_bytes_inside_the_engine(folder, healthy, kind):
    class Spoilt(Engine):
        def keep(self, role, values):
            return super().keep(role, SPOILERS[kind](values) if (role, self.layer) == ("ffn_out", 1) else values)

    dump = Spoilt(folder).run(CALLS)
    assert not screened(dump, layerdiff.load_model(folder)).findings
    assert {finding.source for finding in layerdiff.diff(dump, healthy).findings} == {"engine"}


@pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
def test_a_whole_dump_of_halves_read_as_floats(folder, healthy, type_name):
    dump = {name: as_halves(each, type_name) if each.ndim > 1 else each for name, each in healthy.items()}
    assert only_cause(layerdiff.check(dump, folder)) == ("capture", "capture.halves_as_floats")
    assert only_cause(layerdiff.diff(dump, healthy)) == ("capture", "capture.halves_as_floats")


def test_printed_pointers(folder, healthy, tmp_path):
    rows = (" ".join(f"{value:f}" for value in row[:12]) for row in with_pointers(healthy["logits"]))
    (tmp_path / "log").write_text("".join(f"logits tok {n}: {row}\n" for n, row in enumerate(rows)))
    assert only_cause(layerdiff.check(tmp_path / "log", folder, tokens=CALLS)) == ("capture", "capture.pointers")


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_a_trace_of_another_prompt(tiny_model, name):
    other = [[*CALLS[0][:4], 300, 17, 411, 95, 230], *CALLS[1:]]
    dump, reference = (thin(Engine(tiny_model(name)).run(calls), "layers") for calls in (other, CALLS))
    bare = {key: values for key, values in dump.items() if key not in ("tokens", "steps")}
    report = layerdiff.check(bare, tiny_model(name), tokens=CALLS)
    assert only_cause(report) == ("capture", "capture.other_prompt")
    assert ",".join(map(str, dump["tokens"])) in report.findings[0].causes[0].fix
    for each in (dump, bare):
        assert only_cause(layerdiff.diff(each, reference)) == ("capture", "capture.other_prompt")


@pytest.fixture(scope="module")
def loaded(folder):
    weights = load_file(folder / "model.safetensors")
    return {"tokens": np.array([1])} | {f"weights.{name}": each.astype(np.float16) for name, each in weights.items()}


def test_weights_that_were_loaded_rightly(folder, loaded):
    first_values = {name: values.reshape(-1)[:10] for name, values in loaded.items()}
    turned = {name: each.T if "mlp" in name else each for name, each in loaded.items()}
    rotated = {name: values for name, values in loaded.items() if "q_proj" in name or "k_proj" in name}
    reordered = {name: values[neighbour_order(len(values), 32)] for name, values in rotated.items()}
    for dump in (loaded, first_values, turned, loaded | reordered):
        report = layerdiff.check(dump, folder)
        assert report.verdict == "agrees" and report.summary.startswith(f"{len(loaded) - 1} tensors"), report


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("bias", np.zeros_like, "bias"),
        ("o_proj", np.transpose, "weight_layout"),
        ("o_proj", lambda values: values.T.reshape(-1)[:16], "weight_layout"),
        ("q_proj", lambda values: values[neighbour_order(len(values), 32)], "rope_pairing"),
    ],
)
def test_weights_that_were_not(folder, loaded, part, change, cause):
    changed = {name: change(values) for name, values in loaded.items() if part in name}
    (finding,) = layerdiff.check(loaded | changed, folder).findings
    assert (finding.source, finding.causes[0].kind) == ("engine", cause)
    assert len(finding.causes[0].params["tensors"]) == len(changed)


@pytest.mark.parametrize("rounding", ["float32", "bfloat16_fused"])
@pytest.mark.parametrize("kept", ["logits", "final_norm"])
def test_probabilities_and_choices(folder, rounding, kept):
    full = Engine(folder, HEALTHY[rounding]).run(CALLS, sample=True)
    dump = {name: full[name] for name in ("tokens", "steps", kept, "token_probs", "next_token")}
    assert layerdiff.check(dump, folder).verdict == "agrees"
    last = dump | {name: dump[name][8:] for name in ("token_probs", "next_token")}
    assert layerdiff.check(last, folder).summary.startswith("3 tensors")
    warm = dump["token_probs"] ** 2 / (dump["token_probs"] ** 2).sum(axis=1, keepdims=True)
    (finding,) = layerdiff.check(dump | {"token_probs": warm}, folder).findings
    assert finding.nodes == ["token_probs"] and finding.causes[0].params["temperature"] == pytest.approx(0.5, rel=0.05)
    (finding,) = layerdiff.check(dump | {"next_token": dump["next_token"] + 1}, folder).findings
    assert finding.nodes == ["next_token"]


def test_a_sampled_token_is_not_judged(folder, healthy, tmp_path):
    with layerdiff.Recorder(tmp_path / "trace") as recorder:
        recorder.begin_call(healthy["tokens"])
        recorder.record("logits", healthy["logits"])
        recorder.record("next_token", healthy["logits"].argmin(axis=1), greedy=False)
    report = layerdiff.check(tmp_path / "trace", folder)
    assert report.verdict == "agrees" and any("not greedy" in gap for gap in report.gaps)


def test_a_wrong_weight_and_its_effect_are_one_finding(folder, loaded):
    zeros = {name: np.zeros_like(values) for name, values in loaded.items() if "bias" in name}
    report = layerdiff.check(zeros | Engine(folder, faults=[FAULTS["orch_zero_biases"]]).run(CALLS), folder)
    assert [finding.causes[0].kind for finding in report.findings] == ["bias"]
    assert any("holds only zeros" in note for note in report.notes)
