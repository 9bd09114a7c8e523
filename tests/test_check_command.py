"""`layerdiff check` as users run it: exit statuses, their own commands, and bad input."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import layerdiff
from engines.plain_engine import Engine, varied_calls
from layerdiff.models.tokenizer import load_tokenizer

CALLS = varied_calls(512, lengths=(9, 4, 1))
ENGINE = f"""
import os, signal, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import numpy as np, layerdiff
from safetensors.numpy import save_file
from engines.plain_engine import Engine

path = os.environ["LAYERDIFF_TRACE"]
calls = [[int(token) for token in call.split(",")] for call in os.environ["LAYERDIFF_TOKENS"].split(";")]
dump = {{name: np.ascontiguousarray(values) for name, values in Engine(sys.argv[1]).run(calls).items()}}
print("chatter\\n" * 1000, flush=True)

def record(count):
    recorder = layerdiff.Recorder()
    for name in list(dump)[:count]:
        recorder.record(name, dump[name])

"""


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def dump(folder):
    return Engine(folder).run(CALLS)


@pytest.fixture
def saved(tmp_path):
    def save(arrays):
        np.savez(tmp_path / "trace.npz", **arrays)
        return tmp_path / "trace.npz"

    return save


@pytest.fixture
def check_script(cli, folder):
    def run(ending, *options):
        return cli("check", "--model", folder, *options, "--", sys.executable, "-c", ENGINE + ending, folder)

    return run


def assert_refused(done, *words):
    assert (done.status, done.out) == (2, ""), done
    assert done.err.startswith("error: ") and done.err.count("\n") == 1, done.err
    assert all(word in done.err for word in words), done.err


def test_each_verdict_has_its_status(cli, folder, dump, saved, tmp_path):
    wrong = dump | {"logits": dump["logits"] * 1.1}
    bare = {name: dump[name] for name in ("tokens", "embed")}
    for arrays, status, verdict in ((dump, 0, "agrees"), (wrong, 1, "diverges"), (bare, 3, "inconclusive")):
        reports = ["--report", tmp_path / "r.json", "--report", tmp_path / "r.md"]
        done = cli("check", saved(arrays), "--model", folder, *reports)
        assert (done.status, done.out.split()[0], done.err, "\x1b" in done.out) == (status, verdict.upper(), "", False)
        assert json.loads((tmp_path / "r.json").read_text())["verdict"] == verdict
        assert (tmp_path / "r.md").read_text().startswith(f"# layerdiff: {verdict}")


def test_from_python(folder, dump, tmp_path):
    arrays = {name: values for name, values in dump.items() if name not in ("tokens", "steps")}
    report = layerdiff.check(arrays, folder, tokens=CALLS, report=tmp_path / "r.json")
    assert isinstance(report, layerdiff.Report)
    assert (str(report)[:6], report.calls) == ("AGREES", [9, 4, 1])
    assert report.to_json() == (tmp_path / "r.json").read_text()


@pytest.mark.parametrize(
    "ending",
    [
        "record(1000)",
        "np.savez(path, **dump)",
        "np.savez(open(path, 'wb'), **dump)",
        "save_file(dump, path)",
        "save_file(dump, path + '.safetensors')",
        "os.mkdir(path); np.savez(path + '/mine.npz', **dump)",
        "del dump['tokens'], dump['steps']; np.savez(path, **dump)",
    ],
)
def test_a_command_may_use_the_path_in_any_way(ending, check_script):
    done = check_script(ending, "--length", 12)
    assert (done.status, done.out[:6], "chatter" in done.out + done.err) == (0, "AGREES", False), done


def test_a_crash_is_never_agreement_and_hides_no_fault(check_script):
    done = check_script("record(30); print('last words', flush=True); os.kill(os.getpid(), signal.SIGKILL)")
    assert (done.status, "last words" in done.out) == (3, True), done
    done = check_script("dump['layers.0.v'] *= 2; record(7); sys.exit(1)")
    assert (done.status, " v" in done.out or ".v" in done.out) == (1, True), done
    done = check_script("open(path + '.npz', 'wb').write(b'PK'); sys.exit(9)")
    assert (done.status, "exit status 9" in done.out) == (3, True), done


def test_an_old_trace_is_not_checked_again(check_script, tmp_path):
    assert check_script("np.savez(path, **dump)", "--keep", tmp_path).status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["engine.log", "trace.npz"]
    assert_refused(check_script("pass", "--keep", tmp_path), "recorded nothing", "LAYERDIFF_TRACE")
    (tmp_path / "notes.txt").write_text("mine")
    assert_refused(check_script("pass", "--keep", tmp_path), "left alone")


def test_ids_are_compared_with_the_prompt(smollm_folder):
    model = layerdiff.load_model(smollm_folder)
    ids = [1, *load_tokenizer(model.files).encode("It rains").ids]
    trace = {"embed": model.store.read("model.embed_tokens.weight")[ids]}
    for report in (
        layerdiff.check(trace, model, tokens=ids, prompt="It rains"),
        layerdiff.check(trace | {"tokens": np.array(ids)}, model, prompt="It rains"),
    ):
        assert (report.verdict, [each.causes[0].id for each in report.findings]) == (
            "diverges",
            ["tokens.bos_unwanted"],
        )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", ["Nothing to check"]),
        ("TRACE --engine transformers", ["exactly one"]),
        ("absent.npz", ["absent.npz", "does not exist"]),
        ("TRACE --model ./absent", ["absent", "does not exist"]),
        ("TRACE --original ./absent", ["absent", "does not exist"]),
        ("TRACE --tokens 1,x", ["'x'"]),
        ("TRACE --tokens 1,512", ["512", "vocabulary"]),
        ("TRACE --tokens 7,8,9", ["different inputs", "position 0"]),
        ("TRACE --prompt hello", ["tokenizer.json", "--tokens"]),
        ("TRACE --precision int3", ["int3", "bfloat16"]),
        ("TRACE --budget nan", ["--budget"]),
        ("TRACE --length 9", ["--length"]),
        ("TRACE --dtype float16", ["--dtype", "--engine"]),
        ("TRACE --report out.txt", ["out.txt", ".json"]),
        ("TRACE --faults absent.py", ["absent.py"]),
        ("--engine vllm", ["vllm", "transformers"]),
        ("--engine transformers --gpu-layers 3", ["--gpu-layers"]),
        ("--engine transformers --dtype int8", ["--dtype"]),
        ("--engine transformers --attention quick", ["quick"]),
        ("--engine transformers --device abacus", ["abacus"]),
        ("--engine transformers --threads 0", ["--threads"]),
        ("--engine transformers --length 0", ["--length"]),
        ("--engine transformers --length 4 --tokens 1", ["--length"]),
        ("--", ["empty"]),
        ("-- ./absent", ["Cannot run"]),
    ],
)
def test_bad_usage(arguments, words, cli, folder, dump, saved):
    given = [saved(dump) if word == "TRACE" else word for word in arguments.split()]
    assert_refused(cli("check", "--model", folder, *given), *words)


def test_bad_traces(cli, folder, tiny_model, dump, saved):
    def check(path, model=folder):
        return cli("check", path, "--model", model)

    assert_refused(check(saved({"embed": dump["embed"]})), "--tokens")
    assert_refused(check(saved(dump | {"tokens": dump["tokens"] + 512})), "vocabulary")
    assert_refused(check(saved({"tokens": dump["tokens"], "hidden\x1b[2J": np.ones(3)})), "the name or", r"\x1b")
    assert_refused(check(saved(Engine(tiny_model("mistral")).run(CALLS))), "does not fit")
    assert_refused(check(folder / "config.json"), "not a trace")
    path = saved(dump)
    path.write_bytes(path.read_bytes()[:5000])
    assert_refused(check(path), "cut short")


def test_a_model_that_is_cut_short(cli, folder, dump, saved, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_bytes((folder / name).read_bytes()[:100_000])
    assert_refused(cli("check", saved(dump), "--model", tmp_path), "cut short")


def test_an_internal_error_is_not_a_verdict(cli, folder, dump, saved, monkeypatch):
    monkeypatch.setattr("layerdiff.api.check.examine_dump", lambda *arguments, **options: 1 / 0)
    done = cli("check", saved(dump), "--model", folder)
    assert (done.status, "ZeroDivisionError" in done.err) == (70, True)


def test_a_closed_pipe_changes_neither_status_nor_files(folder, dump, saved, tmp_path):
    command = [sys.executable, "-m", "layerdiff", "check", saved(dump), "-m", folder, "--report", tmp_path / "r.md"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert (process.returncode, (tmp_path / "r.md").exists()) == (0, True)


def test_capture_then_check(cli, folder, tmp_path):
    done = cli("capture", "--engine", "transformers", "--model", folder, "-o", tmp_path, "--tokens", "5,6,7;8")
    assert (done.status, "4 tokens in 2 calls" in done.out) == (0, True)
    assert cli("check", tmp_path, "--model", folder).status == 0
    assert_refused(cli("capture", "--engine", "transformers", "--model", folder, "-o", folder), "left alone")
