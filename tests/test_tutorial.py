"""Runs the commands of docs/tutorial.md, on a tiny model, and looks for the lines that it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

TUTORIAL = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
STEPS = re.findall(r"```sh\n(layerdiff [^`]*)```\n\n```text\n([^`]*)```", TUTORIAL)


def test_the_tutorial_ends_in_agreement(tiny_model, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"MODEL": str(tiny_model("llama")), "PATH": path}
    statuses = []
    for command, shown in STEPS:
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        pattern = r"\n(?:.*\n)*?".join(".*".join(map(re.escape, line.split("…"))) for line in shown.splitlines())
        assert re.search(f"^{pattern}$", done.stdout, re.MULTILINE), done.stdout + done.stderr
        statuses.append(done.returncode)
    assert statuses == [1, 1, 0, 0, 0]
    assert len(list(tmp_path.glob("cases/*.safetensors"))) == 3
