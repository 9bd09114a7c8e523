"""The layering of the package, and what its core leaves out."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np

import layerdiff
from engines.plain_engine import Engine, varied_calls

SOURCE = Path(layerdiff.__file__).parent
# A part may import those in its own row and in the rows above.
LAYERS = [
    {"errors", "finding", "progress", "demo_engine"},
    {"drafts", "limits", "untrusted"},
    {"numerics"},
    {"graph", "weights", "trace"},
    {"models", "dialects", "faults", "inputs", "capturing", "report"},
    {"servers"},
    {"analysis"},
    {"engine"},
    {"card"},
    {"api"},
    {"testing"},
    {"cli", "pytest_plugin", "__init__", "__main__"},
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_only_upward():
    downward = [
        f"{path.relative_to(SOURCE)} imports {name}"
        for path in SOURCE.rglob("*.py")
        for name in imports_of(path)
        if name.startswith("layerdiff.")
        and RANK[name.split(".")[1]] > RANK[path.relative_to(SOURCE).parts[0].removesuffix(".py")]
    ]
    assert not downward


def test_only_what_reads_from_torch_imports_it():
    users = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if {"torch", "transformers"} & {name.partition(".")[0] for name in imports_of(path)}
    }
    outside = {
        path
        for path in users
        if not path.startswith(("capturing/transformers/", "models/traced/", "engine/cuda/", "card/"))
    }
    assert outside == {"trace/foreign/torch_files.py"}


def test_the_engines_that_are_judged_share_no_code_with_the_judge():
    for path in (SOURCE / "demo_engine.py", *(Path(__file__).parent / "engines").rglob("*.py")):
        assert not [name for name in imports_of(path) if name.startswith("layerdiff")], path


def run_without(modules, *arguments):
    script = f"import sys; sys.modules.update(dict.fromkeys({modules})); from layerdiff.cli import main; main()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def test_a_check_needs_only_the_core_dependencies(tiny_model, tmp_path):
    folder = tiny_model("llama")
    np.savez(tmp_path / "trace.npz", **Engine(folder).run(varied_calls(512, lengths=(7, 1))))
    absent = ["torch", "transformers", "ml_dtypes", "safetensors"]
    done = run_without(absent, "check", tmp_path / "trace.npz", "--model", folder)
    assert (done.returncode, done.stdout[:6]) == (0, "AGREES"), done.stderr
    done = run_without(absent, "check", "--engine", "transformers", "--model", folder)
    assert done.returncode == 2
    assert "layerdiff[torch]" in done.stderr


def test_help_imports_nothing_heavy():
    done = run_without(["numpy", "tokenizers", "huggingface_hub"], "check", "--help")
    assert done.returncode == 0, done.stderr


def test_every_public_name_exists():
    assert all(callable(getattr(layerdiff, name)) for name in layerdiff.__all__)


def test_history_needs_no_numpy(tmp_path):
    layerdiff.diff(*[{"logits": np.ones((2, 4))}] * 2, report=tmp_path / "report.json")
    done = run_without(["numpy"], "history", tmp_path / "report.json")
    assert done.returncode == 0, done.stderr
