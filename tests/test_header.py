"""layerdiff.h on the host, and the examples."""

import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import layerdiff

SOURCES = Path(__file__).parent / "header"
EXAMPLES = Path(__file__).parents[1] / "examples"
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-pedantic", "-Werror", "-pthread"]
FINISHED = "finished 1 0\n"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("header")
    (folder / "layerdiff.h").write_text(layerdiff.header())

    def compiled(name, *arguments):
        subprocess.run(["cc", "-I", folder, *arguments, "-o", folder / name], check=True)
        return folder / name

    return compiled


@pytest.fixture(scope="module")
def program(build):
    return build("c", "-std=c99", "-O1", *STRICT, SOURCES / "recording.c", SOURCES / "host_part.c")


def environment(trace, **settings):
    return os.environ | {f"LAYERDIFF_{name}": str(value) for name, value in (settings | {"TRACE": trace}).items()}


def run(program, scenario, trace, before=None, **settings):
    options = {"env": environment(trace, **settings), "preexec_fn": before}
    return subprocess.run([program, scenario], capture_output=True, text=True, timeout=30, **options)


def recorded(trace):
    return {record.name: record for record in layerdiff.read_trace(trace).records}


def assert_intact(trace):
    records = recorded(trace)
    for name, record in records.items():
        np.testing.assert_array_equal(record.load()[0], sum(divmod(int(name.split(".")[1]), 1000)) + np.arange(512))
    return len(records)


def test_the_command_prints_it(cli):
    assert cli("header").out == layerdiff.header()


def test_a_batch_keeps_all_its_rows_and_their_sequences(program, tmp_path):
    run(program, "batch", tmp_path / "trace", MAX_TOKENS=1, FILTER="*.out")
    assert {name: record.load().tolist() for name, record in recorded(tmp_path / "trace").items()} == {
        "tokens": [[11, 12], [13, 14]],
        "sequence": [[-1, 0], [1, 1]],
        "layers.0.out": np.arange(8).reshape(4, 2).tolist(),
    }


def test_types_strides_and_positions(program, tmp_path):
    done = run(program, "layouts", tmp_path / "trace")
    records = recorded(tmp_path / "trace")
    assert done.stdout == FINISHED and "nothing was skipped" in done.stderr
    assert layerdiff.read_trace(tmp_path / "trace").calls == [[11, 12, 13], [14]]
    assert {name: record.load().tolist() for name, record in records.items()} == {
        "weights.w": np.arange(40).reshape(5, 8).tolist(),
        "layers.1.q": np.arange(24).reshape(2, 3, 4).swapaxes(0, 1).tolist(),
        "layers.1.probs": np.arange(18).reshape(2, 3, 3).tolist(),
        "layers.1.k": np.arange(16).reshape(2, 8).tolist(),
        "halves": [[1], [-2.5], [2**-24]],
        "_brains__": [[1], [-2.5], [3]],
        "next_token": [[11], [12], [13]],
        "logits": list(range(8)),
        "other_file": [[1.5, 2.5, 3.5]],
    }
    assert (records["layers.1.k"].positions, records["other_file"].call) == ((0, 2), 1)


def test_it_is_cpp_too_and_shares_its_trace_with_c(build, program, tmp_path):
    part = build("part.o", "-c", SOURCES / "host_part.c")
    mixed = build("cpp", *STRICT, "-std=c++11", "-fno-exceptions", part, "-x", "c++", SOURCES / "recording.c")
    for each in (program, mixed):
        run(each, "layouts", tmp_path / each.name)
    assert (tmp_path / "c/index.jsonl").read_text() == (tmp_path / "cpp/index.jsonl").read_text()


def test_limits_and_filter(program, tmp_path):
    run(program, "layouts", tmp_path, MAX_TOKENS=2, MAX_VALUES=6, FILTER="layers.*, logits,other_file,weights.w")
    assert {name: record.load().tolist() for name, record in recorded(tmp_path).items()} == {
        "weights.w": [0, 1, 2, 3, 4, 5],
        "layers.1.q": [[0, 1, 2, 3, 12, 13], [4, 5, 6, 7, 16, 17]],
        "layers.1.probs": np.arange(18).reshape(2, 3, 3)[:, :2].tolist(),
        "layers.1.k": [[0, 1, 2, 3, 4, 5]],
    }
    assert recorded(tmp_path)["layers.1.q"].positions == (0, 1)


def test_printed_statistics_can_be_read_back(program, tmp_path):
    (tmp_path / "log").write_text(run(program, "layouts", tmp_path / "trace", PRINT=1).stderr)
    printed = recorded(tmp_path / "log")
    for name, record in recorded(tmp_path / "trace").items():
        values = record.load()
        label = f"{name} (part)" if record.positions else name
        assert printed[label].load() == pytest.approx([values.min(), values.max(), values.mean()], rel=1e-5)


def test_it_is_off_by_default(program):
    done = run(program, "layouts", "")
    assert (done.stdout, done.stderr) == (FINISHED, "")


def test_it_compiles_to_nothing(build, tmp_path):
    bare = build("bare", "-std=c99", *STRICT, "-DLAYERDIFF_DISABLE", SOURCES / "recording.c", SOURCES / "host_part.c")
    assert run(bare, "arguments", tmp_path / "trace").stdout == FINISHED
    assert b"layerdiff" not in bare.read_bytes().lower() and not (tmp_path / "trace").exists()


def test_missing_folders_are_made(program, tmp_path):
    run(program, "many", tmp_path / "a run" / "rank0")
    assert assert_intact(tmp_path / "a run" / "rank0") == 200


def test_threads(program, tmp_path):
    assert run(program, "threads", tmp_path).stdout == FINISHED
    assert assert_intact(tmp_path) == 800


def test_a_kill_leaves_a_readable_trace(program, tmp_path):
    assert run(program, "killed", tmp_path).returncode == -signal.SIGKILL
    assert assert_intact(tmp_path) >= 200


def test_a_limit_on_file_size_ends_the_trace_and_not_the_engine(program, tmp_path):
    done = run(program, "many", tmp_path, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert done.stdout == FINISHED and done.stderr.count("\n") == 1
    assert assert_intact(tmp_path) == 24 and "stopped" in layerdiff.read_trace(tmp_path).damage


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_does_too(program, tmp_path):
    done = run(program, "full", tmp_path)
    assert done.stdout == FINISHED and "No space left" in layerdiff.read_trace(tmp_path).damage


@pytest.mark.parametrize("name", ["data.bin", "index.jsonl"])
def test_only_an_older_trace_is_replaced(program, tmp_path, name):
    (tmp_path / name).write_text("precious")
    done = run(program, "many", tmp_path)
    assert done.stdout == FINISHED and "not of a trace" in done.stderr and (tmp_path / name).read_text() == "precious"
    run(program, "threads", tmp_path / "trace")
    run(program, "many", tmp_path / "trace")
    assert assert_intact(tmp_path / "trace") == 200


@pytest.mark.parametrize("name", ["data.bin", "index.jsonl"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_link_in_an_older_trace_is_written_through(program, tmp_path, name, link):
    run(program, "layouts", tmp_path / "trace")
    before = (tmp_path / "trace" / name).rename(tmp_path / "precious").read_bytes()
    link(tmp_path / "precious", tmp_path / "trace" / name)
    run(program, "many", tmp_path / "trace")
    assert assert_intact(tmp_path / "trace") == 200 and (tmp_path / "precious").read_bytes() == before


def test_a_link_to_nothing_makes_no_file(program, tmp_path):
    (tmp_path / "data.bin").symlink_to(tmp_path / "elsewhere")
    assert "cannot record" in run(program, "many", tmp_path).stderr and not (tmp_path / "elsewhere").exists()


def test_a_second_process_leaves_the_trace_alone(program, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "waiting"], env=environment(tmp_path), **pipes) as first:
        first.stdout.readline()
        assert "another process" in run(program, "layouts", tmp_path).stderr
        first.communicate()
    assert assert_intact(tmp_path) == 200


def test_the_example_engine(build, tiny_model, monkeypatch):
    folder, flags = tiny_model("llama"), ["-std=c99", "-O1", "-Wall", "-Werror", EXAMPLES / "c/engine.c", "-lm"]
    healthy, faulty = build("healthy", *flags), build("faulty", *flags, "-DWRONG_ROPE")
    for limits in ({}, {"MAX_TOKENS": "40", "MAX_VALUES": "32"}):
        for name, value in limits.items():
            monkeypatch.setenv(f"LAYERDIFF_{name}", value)
        report = layerdiff.check(model=folder, command=[str(healthy), str(folder)])
        assert report.verdict == "agrees" and report.summary.startswith("44 tensors"), report
        (finding,) = layerdiff.check(model=folder, command=[str(faulty), str(folder)]).findings
        assert finding.causes[0].kind == "rope_pairing"


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
def test_the_rust_recipe(tmp_path):
    shutil.copy(EXAMPLES / "rust/layerdiff.rs", tmp_path)
    (tmp_path / "main.rs").write_text(
        """mod layerdiff;
        fn main() -> std::io::Result<()> {
            let mut trace = layerdiff::Trace::from_env()?.unwrap();
            trace.begin_call(&[5, 6])?;
            trace.record("embed", &[1, 2, 2], &[1.0, 2.0, 3.0, 4.0])?;
            trace.record("logits", &[2], &[0.5, -0.5])
        }"""
    )
    subprocess.run(["rustc", "--edition=2021", "-Dwarnings", "main.rs"], cwd=tmp_path, check=True)
    run(tmp_path / "main", "", tmp_path / "trace")
    assert layerdiff.read_trace(tmp_path / "trace").calls == [[5, 6]]
    assert [each.load().tolist() for each in recorded(tmp_path / "trace").values()] == [[[[1, 2], [3, 4]]], [0.5, -0.5]]
