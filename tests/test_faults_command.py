"""Browsing the catalogue, and adding to it from a file."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import layerdiff
from engines.plain_engine import Engine, varied_calls
from layerdiff.analysis.allowing import read_allowed

OWN_FAULT = """
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.faults.definition import Variant, fault
from layerdiff.graph.operations import Activation


@dataclass(frozen=True)
class Wavy(Activation):
    def apply(self, context, *inputs):
        return np.sin(inputs[0]) * inputs[1]


@fault("activation.sine", Activation, does="The activation is a sine", needs="SiLU", fix="use SiLU")
def sine(site):
    yield Variant(lambda node: replace(node, operation=Wavy("silu")))
"""


def test_every_fault_is_listed_and_explained(cli):
    listed = {line.split()[0] for line in cli("faults").out.splitlines() if line}
    assert listed > {"tokens.bos_missing", *(fault.id for fault in layerdiff.list_faults())}
    fault = layerdiff.list_faults()[0]
    for name in (fault.id, fault.kind):
        done = cli("faults", name)
        assert (done.status, fault.fix in done.out, fault.needs in done.out) == (0, True, True)


def test_every_id_in_the_source_is_listed_and_can_be_allowed(cli):
    listed = {line.split()[0] for line in cli("faults").out.splitlines()[:-1] if line}
    kinds = "|".join({each.partition(".")[0] for each in listed})
    source = "".join(path.read_text(encoding="utf-8") for path in Path(layerdiff.__file__).parent.rglob("*.py"))
    assert set(re.findall(rf'"((?:{kinds})\.(?!weight"|bias"|json"|py")[a-z_]+)"', source)) <= listed
    assert set(read_allowed(listed)) == listed


def test_a_misspelt_id_gets_a_suggestion(cli):
    done = cli("faults", "norm.epsilom")
    assert (done.status, "norm.epsilon" in done.err) == (2, True)


def test_a_users_fault_is_named(tiny_model, tmp_path):
    class Sine(Engine):
        def gated(self, gate, up):
            return np.sin(gate) * up

    np.savez(tmp_path / "trace.npz", **Sine(tiny_model("llama")).run(varied_calls(512, lengths=(9, 1))))
    (tmp_path / "own.py").write_text(OWN_FAULT)
    options = ["--model", tiny_model("llama"), "--faults", "own.py", "--faults", "own.py", "--report", "report.json"]
    # In another process, so that the fault is not registered for other tests.
    done = subprocess.run([sys.executable, "-m", "layerdiff", "check", "trace.npz", *options], cwd=tmp_path)
    assert done.returncode == 1
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert [(cause["id"], cause["status"]) for cause in finding["causes"]] == [("activation.sine", "reproduced")]


def test_a_broken_faults_file_is_bad_input(cli, tmp_path):
    (tmp_path / "own.py").write_text("import sys; sys.exit(1)")
    done = cli("faults", "--faults", tmp_path / "own.py")
    assert (done.status, "own.py raised SystemExit" in done.err) == (2, True)
