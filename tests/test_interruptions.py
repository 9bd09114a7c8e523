"""Signals, a full disk, a closed pipe and a second writer leave nothing half done."""

import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import layerdiff
from engines.plain_engine import Engine
from fuzzing.targets import CALLS, small_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and process groups")

LAYERDIFF = [sys.executable, "-m", "layerdiff"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("small") / "model")


@pytest.fixture
def checking(model, tmp_path):
    """The command line of a healthy check, which would replace an earlier report."""
    np.savez(tmp_path / "trace.npz", **Engine(model).run(CALLS))
    (tmp_path / "report.json").write_text("earlier")
    return [*LAYERDIFF, "check", tmp_path / "trace.npz", "--model", model, "--report", tmp_path / "report.json"]


def with_default_signals():
    for each in (signal.SIGINT, signal.SIGHUP):  # a test runner in the background may ignore them
        signal.signal(each, signal.SIG_DFL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_engine_and_its_workers(number, model, tmp_path):
    os.mkfifo(alive := tmp_path / "alive")
    (scratch := tmp_path / "scratch").mkdir()
    (report := tmp_path / "report.json").write_text("earlier")
    engine = ["sh", "-c", '(trap "" TERM; echo started; exec sleep 60) > "$0" & wait', alive]
    command = [*LAYERDIFF, "check", "--model", model, "--report", report, "--", *engine]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, preexec_fn=with_default_signals) as process, alive.open() as worker:
        assert worker.readline() == "started\n"
        process.send_signal(number)
        assert process.wait() == 128 + number
        assert select.select([worker], [], [], 20)[0], "the worker still holds the pipe"
    assert report.read_text() == "earlier" and not list(scratch.iterdir())


def test_the_engine_ends_when_layerdiff_is_killed(model, tmp_path):
    os.mkfifo(alive := tmp_path / "alive")
    engine = ["sh", "-c", 'exec > "$0"; echo started; exec sleep 60', alive]
    command = [*LAYERDIFF, "check", "--model", model, "--keep", tmp_path / "kept", "--", *engine]
    with subprocess.Popen(command) as process, alive.open() as pipe:
        assert pipe.readline() == "started\n"
        process.kill()
        assert select.select([pipe], [], [], 20)[0], "the engine still holds the pipe"


def test_a_full_disk_keeps_the_earlier_report(checking, tmp_path):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = subprocess.run(checking, preexec_fn=fill_disk, capture_output=True, text=True)
    assert done.returncode == 2 and "report.json could not be written" in done.stderr
    assert done.stdout.startswith("AGREES") and (tmp_path / "report.json").read_text() == "earlier"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["report.json", "trace.npz"]


@pytest.mark.parametrize(("output", "status"), [("closed pipe", 0), ("/dev/full", 2)])
def test_output_that_cannot_be_written_costs_no_report(output, status, checking, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        stream = pipe if output == "closed pipe" else full
        assert subprocess.run(checking, stdout=stream, stderr=stream).returncode == status
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "agrees"


def test_closed_streams_change_no_status(checking):
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *checking]).returncode == 0


def record(path, value):
    recorder = layerdiff.Recorder(path)
    recorder.begin_call([value])
    recorder.record("embed", np.full((1, 32), value, np.float32))
    return recorder


def contents(path):
    trace = layerdiff.read_trace(path)
    return trace.calls, [each.load().max() for each in trace.records]


def test_a_second_recording_does_not_mix_with_one_that_goes_on(tmp_path):
    with record(tmp_path, 1) as first, record(tmp_path, 2):
        first.record("logits", np.ones((1, 512), np.float32))
    assert contents(tmp_path) == ([[2]], [2])


def test_ranks_are_not_hidden_by_an_older_trace_in_their_folder(tmp_path):
    record(tmp_path, 1).close()
    layerdiff.Recorder(tmp_path, rank=0, ranks=2).close()
    with pytest.raises(layerdiff.InputError, match="another's ranks"):
        layerdiff.read_trace(tmp_path)


def test_a_recording_follows_no_link_in_an_older_trace(tmp_path):
    record(tmp_path / "trace", 1).close()
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "trace/data.bin").unlink()
    (tmp_path / "trace/data.bin").symlink_to(tmp_path / "precious")
    record(tmp_path / "trace", 2).close()
    assert (tmp_path / "precious").read_text() == "mine" and contents(tmp_path / "trace") == ([[2]], [2])


def test_a_recording_that_an_error_ended_never_agrees(model, tmp_path):
    dump = Engine(model).run(CALLS[:1])
    with pytest.raises(RuntimeError), layerdiff.Recorder(tmp_path) as recorder:
        recorder.begin_call(CALLS[0])
        recorder.record("layers.0.out", dump["layers.0.out"])
        raise RuntimeError
    report = layerdiff.check(tmp_path, model)
    assert report.verdict == "inconclusive" and "RuntimeError" in report.gaps[0]


def test_a_capture_replaces_only_a_trace_and_only_once_it_is_whole(model, tmp_path):
    def interrupt(activity, share):
        if share:
            raise KeyboardInterrupt

    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(layerdiff.InputError, match="not a trace"):
        layerdiff.capture("transformers", model, tmp_path, tokens=CALLS)
    record(trace := tmp_path / "trace", 1).close()
    notes = notes.rename(trace / notes.name)
    with pytest.raises(KeyboardInterrupt):
        layerdiff.capture("transformers", model, trace, tokens=CALLS, progress=interrupt)
    assert contents(trace) == ([[1]], [1])
    layerdiff.capture("transformers", model, trace, tokens=CALLS)
    assert contents(trace)[0] == CALLS and notes.read_text() == "mine"
    assert sorted(each.name for each in trace.iterdir()) == ["data.bin", "index.jsonl", "notes.txt"]


def test_no_code_of_a_model_folder_runs(model, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(model, tmp_path / "model"))
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": classes}
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers asks, unless it is told
    for model_type in ("llama", "own"):
        (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
        with suppress(layerdiff.InputError):
            layerdiff.capture("transformers", folder, tmp_path / "trace", tokens=CALLS)
    assert (tmp_path / "trace").exists() and not (tmp_path / "ran").exists()
