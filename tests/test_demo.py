"""The demo, through the ordinary check."""

import json

import layerdiff
from layerdiff.api.demo import found_the_faults


def test_the_demo_names_its_faults(cli, tmp_path):
    done = cli("demo", "--report", tmp_path / "demo.json")
    assert done.status == 0, done
    assert done.out.startswith("$ layerdiff check --model HuggingFaceTB/SmolLM2-135M-Instruct -- ")
    findings = json.loads((tmp_path / "demo.json").read_text())["findings"]
    assert [[cause["kind"] for cause in each["causes"]] for each in findings] == [
        ["norm"],
        ["rope_pairing"],
        ["head_mapping"],
    ]


def test_the_mended_engine_agrees():
    report = layerdiff.demo(mend=["epsilon", "rope", "heads"])
    assert report.verdict == "agrees", report
    assert not found_the_faults(report)


def test_an_unknown_fault_is_refused(cli):
    done = cli("demo", "--mend", "everything")
    assert (done.status, "epsilon, rope, heads" in done.err) == (2, True)
