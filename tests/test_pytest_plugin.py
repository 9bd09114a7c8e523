"""The plugin and `layerdiff.testing`, as another project uses them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import layerdiff
from engines import other_architectures
from engines.plain_engine import Engine, thin, varied_calls
from engines.planted import FAULTS
from layerdiff.testing import assert_agrees, recording

PROJECT = """
import os
from pathlib import Path

import pytest

from layerdiff.demo_engine import Engine

MODEL = Path(os.environ["MODEL"])


@pytest.mark.parametrize("bugs", ["", "rope", "epsilon"])
def test_engine(parity, bugs):
    engine = Engine(MODEL, {bugs})
    with parity.recording(MODEL, length=16, allow=["norm.epsilon"]) as run:
        for ids in run.calls:
            run.begin_call(ids)
            engine.forward(ids)
            for name, parts in engine.dump.items():
                run.record(name, parts[-1])
    assert len(run.result.findings) == (bugs == "epsilon")
"""


def run_pytest(folder, source, *arguments, **environment):
    (folder / "test_engine.py").write_text(source)
    command = [sys.executable, "-m", "pytest", f"--basetemp={folder / 'temporary'}", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def test_a_failure_shows_the_short_report_and_saves_the_full_one(tiny_model, tmp_path):
    done = run_pytest(tmp_path, PROJECT, MODEL=str(tiny_model("llama")))
    assert "1 failed, 2 passed" in done.stdout, done.stdout
    assert "DIVERGES  1 fault" in done.stdout
    assert "[rope_pairing.adjacent]" in done.stdout
    named = [Path(each) for each in re.search("Full report: (.*)", done.stdout)[1].split(", ")]
    assert sorted(named) == sorted(path for path in tmp_path.glob("temporary/*[0-9]/layerdiff.*"))
    assert [path.suffix for path in named] == [".html", ".json", ".md"]
    assert 'id="by_position"' in named[0].read_text(encoding="utf-8")


def test_a_folder_collects_every_report(tiny_model, tmp_path):
    run_pytest(tmp_path, PROJECT, "--layerdiff-reports=reports", MODEL=str(tiny_model("llama")))
    verdicts = sorted(path.read_text(encoding="utf-8").split()[2] for path in tmp_path.glob("reports/*.md"))
    assert verdicts == ["agrees", "agrees", "diverges"]


def test_the_plugin_imports_nothing_heavy(tmp_path):
    source = """
import sys

def test_modules(parity):
    loaded = {name for name in sys.modules if name.partition(".")[0] in ("layerdiff", "numpy", "jinja2", "click")}
    assert loaded == {"layerdiff", "layerdiff.pytest_plugin"}
"""
    done = run_pytest(tmp_path, source, "-p", "layerdiff.pytest_plugin", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout


def test_assert_agrees_needs_no_fixture(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder, calls = tiny_model("llama"), varied_calls(512, lengths=(8, 1))
    healthy = Engine(folder).run(calls)
    assert layerdiff.testing.assert_agrees(healthy, folder).detail is None
    assert not list(tmp_path.iterdir())
    with pytest.raises(AssertionError, match="DIVERGES"):
        assert_agrees(Engine(folder, faults=[FAULTS["rope_neighbours"]]).run(calls), folder)
    assert len(list(tmp_path.glob("*/report.*"))) == 3
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_agrees({name: healthy[name] for name in ("tokens", "embed")}, folder)


def test_a_recording_needs_no_calls_but_must_hold_something(tiny_model):
    folder = tiny_model("llama")
    with recording(folder, length=12) as run:
        run.record("logits", thin(Engine(folder).run(run.calls), "logits")["logits"])
    assert run.result.calls == [len(ids) for ids in run.calls]
    with pytest.raises(layerdiff.InputError, match="Nothing was recorded"), recording(folder):
        pass


def test_a_recording_loads_its_model_as_a_check_does(other_model, tmp_path):
    folder = other_model("granite")
    path = other_architectures.convert(folder, tmp_path / "model.gguf", "F32")
    with pytest.raises(layerdiff.InputError, match="Nothing was recorded"), recording(path, original=folder):
        pass
