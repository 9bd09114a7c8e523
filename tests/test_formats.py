"""Every format gives the same answer, as written and as people save it."""

import functools
import json
import os
import pickle
import struct

import numpy as np
import pytest
import torch

import layerdiff
from dump_writers import WRITERS, npz, orch_checkpoints, polygraphy_run, shaped_checkpoints
from engines.plain_engine import HEALTHY, Engine, varied_calls
from engines.planted import FAULTS
from layerdiff import InputError

TEXT_FORMATS = ("checkpoint_lines", "logit_lines", "printed_values", "printed_statistics", "eval_callback")
WITHOUT_TOKENS = (*TEXT_FORMATS[:-1], "polygraphy")
ONE_CALL = ("transformers_debugger", "sglang_dumper", "polygraphy", "llama_debug", "eval_callback")


@pytest.fixture(scope="module")
def run(tiny_model):
    @functools.cache
    def dump(fault=None, lengths=(9, 1, 1), rounding="float32", model="llama3"):
        engine = Engine(tiny_model(model), HEALTHY[rounding], [FAULTS[fault]] if fault else [])
        return engine.run(varied_calls(512, lengths=lengths), sample=model == "gpt2")

    return dump


@pytest.fixture
def check(tiny_model):
    def checked(path, dump=None, model="llama3", **options):
        calls = dump and [dump["tokens"][dump["steps"] == step].tolist() for step in np.unique(dump["steps"])]
        return layerdiff.check(path, tiny_model(model), tokens=calls, **options)

    return checked


def written(name, run, folder, **options):
    dump = run(lengths=(11,) if name in ONE_CALL else (9, 1, 1), **options)
    return WRITERS[name](dump, folder), dump if name in WITHOUT_TOKENS else None


def content(path):
    trace = layerdiff.read_trace(path)
    records = [(each.name, each.type, each.positions, each.step, each.load().tobytes()) for each in trace.records]
    return records, trace.calls, trace.damage, trace.gaps


@pytest.mark.parametrize("rounding", ["float32", "float16_fused"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_healthy_run_agrees(name, rounding, run, check, tmp_path):
    # llama.cpp's dialects allow llama.cpp's rounding, which is finer than a float16 engine's.
    precision = rounding[:7] if name in ("eval_callback", "llama_debug") else None
    report = check(*written(name, run, tmp_path, rounding=rounding), precision=precision)
    assert report.verdict == "agrees", report


@pytest.mark.parametrize("name", WRITERS)
def test_a_faulty_run_gives_the_same_finding(name, run, check, tmp_path):
    report = check(*written(name, run, tmp_path, fault="gelu_for_silu"))
    (finding,) = report.findings
    if name == "printed_statistics":  # they locate a fault, but cannot name it
        assert finding.nodes == ["layers.0.ffn_act"]
    else:
        assert {cause.kind for cause in finding.causes} == {"activation"}, report


@pytest.mark.parametrize("fastest_first", [True, False])
def test_shaped_checkpoints(fastest_first, run, check, tmp_path):
    healthy, faulty = (run(fault, (3,), model="gpt2") for fault in (None, "silu_for_gelu"))
    report = check(shaped_checkpoints(healthy, tmp_path, fastest_first), healthy, "gpt2")
    assert report.verdict == "agrees" and report.summary.startswith("13 tensors"), report
    assert layerdiff.diff(tmp_path, healthy).verdict == "agrees"
    (finding,) = check(shaped_checkpoints(faulty, tmp_path, fastest_first), faulty, "gpt2").findings
    assert finding.causes[0].kind == "activation"


@pytest.mark.parametrize("suffix", [".bin", ".f32", ".f16"])
def test_files_from_fwrite_under_any_names(suffix, run, check, tmp_path):
    dump = run(lengths=(5,))
    for index, name in enumerate(("embed", "layers.0.attn_norm", "layers.0.q", "layers.0.out")):
        sizes = struct.pack("<iqq", 2, *dump[name].shape[::-1]) * (suffix == ".bin")
        values = dump[name].astype(np.float16 if suffix == ".f16" else np.float32)
        (tmp_path / f"t{index}{suffix}").write_bytes(sizes + values.tobytes())
    report = check(tmp_path, dump)
    assert report.verdict == "agrees" and len(report.nodes) == 4, report


def test_rows_beyond_the_given_tokens_are_listed(run, tiny_model):
    dump = run(lengths=(11,))
    report = layerdiff.check({"layers.0.out": dump["layers.0.out"]}, tiny_model("llama3"), tokens=dump["tokens"][:4])
    assert any("Rows beyond the 4 tokens" in gap for gap in report.gaps), report


def test_ten_greedy_tokens(run, check, tiny_model, tmp_path):
    dump = run(None, (3,), model="gpt2")
    ids = dump["tokens"].tolist()
    for _ in range(10):
        ids.append(Engine(tiny_model("gpt2")).run([ids])["logits"][-1].argmax())
    np.save(tmp_path / "checkpoint_12_tokens.npy", ids[3:])
    assert check(tmp_path, dump, "gpt2").verdict == "agrees"
    np.save(tmp_path / "checkpoint_12_tokens.npy", [*ids[3:-1], ids[-1] ^ 1])
    assert "After position 11" in check(tmp_path, dump, "gpt2").findings[0].title


@pytest.mark.parametrize("role", ["attn", "attn_out"])
@pytest.mark.parametrize("with_values", [True, False])
def test_attention_output_is_told_by_value(role, with_values, run, check, tmp_path):
    names = {"layer0_attention_output": f"layers.0.{role}"} | (
        {"layer0_v_pre_rope": "layers.0.v"} if with_values else {}
    )
    arrays = {f"{name}_tok{token}": values for name, token, values in orch_checkpoints(run(), names)}
    report = check(npz(arrays, tmp_path))
    assert report.verdict == "agrees" and f"layers.0.{role}" in [node.name for node in report.nodes]


@pytest.mark.parametrize("rows", [[0, 9, 10], [8, 9, 10], [0], [0, 1, 2, 3]])
def test_printed_rows_are_placed_by_value(rows, run, check, tmp_path):
    dump = run()
    lines = (
        f"blk{n} = [{', '.join(f'{v:g}' for v in dump[f'layers.{n}.out'][row, :8])}]\n" for row in rows for n in (0, 1)
    )
    (tmp_path / "log").write_text("".join(lines))
    for names in (None, "blk{N}=layers.{N}.out"):
        report = check(tmp_path / "log", dump, names=names)
        assert report.verdict == "agrees" and [node.rows for node in report.nodes] == [len(rows)] * 2


def test_names_from_the_command_line(run, cli, tiny_model, tmp_path):
    values = run(lengths=(3,))["layers.0.q"]
    log = tmp_path / "log"
    log.write_text(f"q_proj min={values.min():.3f} max={values.max():.3f} mean={values.mean():.3f}\n")
    (tmp_path / "names.toml").write_text('q_proj = "layers.0.q"')
    common = "check", log, "--model", tiny_model("llama3"), "--tokens", ",".join(map(str, run(lengths=(3,))["tokens"]))
    assert cli(*common).status == 3
    assert cli(*common, "--names", tmp_path / "names.toml").status == 0
    assert cli(*common, "--names", "q_proj=layers.1.q").status == 1
    mistakes = {"k_proj=layers.0.k": "no tensor is called", "q_proj": "LABEL=NODE", log: "not a map"}
    for names, message in (mistakes | {"q_proj=layers.0.qq": "Did you mean layers.0.q?"}).items():
        outcome = cli(*common, "--names", names)
        assert outcome.status == 2 and message in outcome.err


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte_order_mark": lambda text: "\ufeff" + text,
    "blank_lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no_last_line_break": str.rstrip,
    "other_lines": lambda text: text.replace("\n", "\n[warn] cache: 12 MiB, 3 of 4 slots {busy}\n"),
    "copied_from_a_page": lambda text: text.replace(" ", "\xa0"),
    "colour": lambda text: text.replace("\n", "\x1b[0m\n\x1b[32m"),
    **{
        f"prefix {prefix}": lambda text, prefix=prefix: prefix + text.replace("\n", f"\n{prefix}")
        for prefix in (
            "2025-10-07T19:47:11.123Z  INFO worker::cuda: ",
            "2025-10-07 19:47:11,123 - DEBUG - ",
            "engine-1  | ",
            "[19:47:11] [debug] model.cpp:120: ",
            "INFO:root:",
            "Oct  7 19:47:11 gpu1 worker[312]: ",
        )
    },
}


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_logs_as_people_save_them(name, run, tmp_path):
    path, _ = written(name, run, tmp_path)
    clean, text = content(path), path.read_text()
    for variant, change in SAVED.items():
        path.write_bytes(change(text).encode())
        assert content(path) == clean, variant
    path.write_text(text, "utf-16", newline="\r\n")
    assert content(path) == clean


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_a_log_cut_anywhere_is_read_as_far_as_it_goes(name, run, tmp_path):
    path, _ = written(name, run, tmp_path)
    whole, text = content(path)[0], path.read_text()
    for stop in range(len(text) * 2 // 3, len(text) * 2 // 3 + 260, 1 if name != "eval_callback" else 9):
        path.write_text(text[:stop])
        records = content(path)[0]
        assert records and [each[-1] for each in records] == [each[-1] for each in whole[: len(records)]], stop


def test_llama_cpps_log_cut_between_two_tensors_does_not_agree(run, check, tmp_path):
    path, _ = written("eval_callback", run, tmp_path)
    path.write_text(path.read_text().rpartition("common_debug_cb_eval")[0])
    assert check(path).verdict == "inconclusive"


@pytest.mark.parametrize("name, size", [("eval_callback", "hidden_size"), ("llama_debug", "vocab_size")])
def test_llama_cpps_dumps_of_another_model_are_refused(name, size, run, other_model, tmp_path):
    with pytest.raises(InputError, match="another model"):
        layerdiff.check(written(name, run, tmp_path)[0], other_model("llama", **{size: 640}))


def test_a_fault_before_the_cut_is_found(run, check, tmp_path):
    path, dump = written("checkpoint_lines", run, tmp_path, fault="gelu_for_silu")
    path.write_text(path.read_text()[:4000])
    report = check(path, dump)
    assert report.verdict == "diverges" and "cut short" in report.gaps[0]


@pytest.mark.parametrize(
    "line",
    [
        '{"chk":"C1","tok":0,"values":[0.50,nan,-inf,inf,-nan]}',
        '{"chk":"C1","tok":0,"values":[0.50, NaN, -Infinity, "inf", null]}',
        "After layer 0[0..4]: 0.50 nan -inf INF -nan(ind)",
    ],
)
def test_nan_and_infinity(line, check, tmp_path):
    (tmp_path / "log").write_text(line + "\n")
    (record,) = layerdiff.read_trace(tmp_path / "log").records
    np.testing.assert_array_equal(record.load(), [0.5, np.nan, -np.inf, np.inf, np.nan])
    assert check(tmp_path / "log", {"tokens": np.array([5]), "steps": np.array([0])}, budget=0).verdict == "diverges"


def test_json_lines_that_ran_together_or_lost_their_name(tmp_path):
    line = '{"chk":"C1","tok":%d,"values":[0.5,0.25]}'
    (tmp_path / "log").write_text(f'{{"tok":2,"values":[1.5]}}\n{line % 0}{line % 1}\n')
    trace = layerdiff.read_trace(tmp_path / "log")
    assert [record.positions for record in trace.records] == [(0,), (1,)] and "first line 1" in trace.gaps[0]


def test_a_file_of_several_runs(run, tmp_path):
    path = tmp_path / "outputs.json"
    path.write_text(
        json.dumps({"lst": [["good", polygraphy_run(run())], ["bad", polygraphy_run(run("gelu_for_silu"))]]})
    )
    with pytest.raises(InputError, match=r"outputs\.json#good"):
        layerdiff.read_trace(path)
    assert layerdiff.diff(f"{path}#bad", f"{path}#good").pairs[0].first_divergence == "layers.0.ffn_out"


class _MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_objects_are_never_unpickled(tmp_path):
    value = _MakesFolder(tmp_path / "made")
    torch.save({"embed": value}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(value, protocol=2))
    np.save(tmp_path / "c.npy", np.array([value]))
    np.savez(tmp_path / "d.npz", embed=np.array([value]))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(InputError):
            layerdiff.show(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {*TEXT_FORMATS, "llama_debug"}))
def test_a_file_cut_short_is_refused_by_name(name, run, tmp_path):
    path, _ = written(name, run, tmp_path)
    victim = path if path.is_file() else max(path.iterdir())
    victim.write_bytes(victim.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"cut short|damaged") as refusal:
        layerdiff.show(path)
    assert victim.name in str(refusal.value)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".trace"])
@pytest.mark.parametrize("name", ["npz", "orch_manifest", "checkpoint_lines", "printed_statistics", "eval_callback"])
def test_convert_loses_nothing(name, suffix, run, check, tmp_path):
    path, dump = written(name, run, tmp_path, rounding="bfloat16_fused")
    converted = layerdiff.convert(path, tmp_path / f"converted{suffix}")
    assert content(converted) == content(path)
    if suffix == ".npz":
        assert check(converted, dump, precision="bf16").verdict == "agrees"


def test_converted_files_open_in_their_own_libraries(tmp_path):
    import safetensors.torch

    values = torch.randn(5, 8).bfloat16()
    with layerdiff.Recorder(tmp_path / "trace") as recorder:
        for ids, rows in (([1, 2, 3, 4], values[:4]), ([5], values[4:])):
            recorder.begin_call(ids)
            recorder.record("embed", rows)
    arrays = np.load(layerdiff.convert(tmp_path / "trace", tmp_path / "a.npz"))
    np.testing.assert_array_equal(arrays["embed"], values.float())
    assert arrays["tokens"].tolist() == [1, 2, 3, 4, 5] and arrays["steps"].tolist() == [0, 0, 0, 0, 1]
    tensors = safetensors.torch.load_file(layerdiff.convert(tmp_path / "trace", tmp_path / "a.safetensors"))
    assert torch.equal(tensors["embed"], values)


def test_convert_overwrites_nothing(run, cli, tmp_path):
    path, _ = written("npz", run, tmp_path)
    before = path.read_bytes()
    (tmp_path / "link.npz").symlink_to(path)
    for destination in (path, tmp_path / "link.npz", tmp_path, tmp_path / "run.csv"):
        assert cli("convert", path, destination).status == 2
    assert path.read_bytes() == before and len(list(tmp_path.iterdir())) == 2


def test_show_gives_a_small_deviation_beside_a_large_mean():
    values = (1000 + np.random.default_rng(0).normal(size=100_000) / 100).astype(np.float32)
    for each in layerdiff.show({"offset": values, "centred": values - 1000}).tensors:
        assert each.std == pytest.approx(values.std(dtype=np.float64), rel=1e-3)


def test_show(cli, tmp_path):
    np.savez(tmp_path / "a.npz", wild=np.array([[1, np.nan, np.inf, 7e4]], np.float32), calm=np.arange(6).reshape(2, 3))
    outcome = cli("show", tmp_path / "a.npz", "--report", tmp_path / "a.json", "--report", tmp_path / "a.md")
    assert outcome.status == 0 and "1 NaN; 1 infinite; 1 would overflow float16" in outcome.out
    calm = json.loads((tmp_path / "a.json").read_text())["tensors"][1]
    assert [calm[key] for key in ("type", "shape", "min", "max", "mean")] == ["int64", [2, 3], 0, 5, 2.5]
    assert "| wild |" in (tmp_path / "a.md").read_text()
