"""The header's CUDA path and the Recorder's deferred copies. All but the compilation needs a GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import layerdiff

SOURCES = Path(__file__).parent / "header"
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    (folder / "layerdiff.h").write_text(layerdiff.header())
    sources = [SOURCES / "reusing.cu", SOURCES / "host_part.c"]
    subprocess.run(["nvcc", "-Werror=all-warnings", "-I", folder, *sources, "-o", folder / "engine"], check=True)
    return folder / "engine"


def run(command, trace, **settings):
    environment = os.environ | {"LAYERDIFF_TRACE": str(trace)} | {f"LAYERDIFF_{k}": v for k, v in settings.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    recorded = layerdiff.read_trace(trace)
    return done, recorded, {record.name: record.load() for record in recorded.records}


@needs_nvcc
def test_the_cuda_path_links_with_c(program):
    assert program.is_file()


@needs_nvcc
@needs_gpu
@pytest.mark.parametrize("tool", [None, "memcheck", "initcheck", "synccheck"])
@pytest.mark.parametrize("staging", ["256", "1"])
def test_a_buffer_may_be_overwritten_straight_after_the_call(program, tmp_path, tool, staging):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"] if tool else []
    done, trace, values = run([*sanitizer, program], tmp_path / "trace", STAGING_MB=staging)
    base = np.arange(8 * 4096, dtype=np.float32).reshape(8, 4096)
    for step in range(40):
        np.testing.assert_array_equal(values[f"layers.{step}.out"], base + np.float32(1e5 * step))
    np.testing.assert_array_equal(values["heads_first"], np.arange(512).reshape(4, 8, 16).swapaxes(0, 1))
    np.testing.assert_array_equal(values["padded"], base[:, :128:2].reshape(8, 4, 16))
    np.testing.assert_array_equal(values["halves"], np.arange(256).reshape(8, 32))
    np.testing.assert_array_equal(values["weights.huge"], np.arange(128 * 4096).reshape(128, 4096))
    np.testing.assert_array_equal(values["after_graph"], base + 7)
    assert list(values)[2:5] == ["layers.2.out", "between", "layers.3.out"]
    assert "in_graph" not in values
    assert "inside a CUDA graph" in done.stderr and "inside a CUDA graph" in trace.gaps[0]
    assert "ERROR SUMMARY: 0 errors" in done.stdout if tool else "ended: 1" in done.stdout


@needs_nvcc
@needs_gpu
def test_limits_apply_on_the_device(program, tmp_path):
    command = ["compute-sanitizer", "--error-exitcode", "9", program]
    _, _, values = run(command, tmp_path / "trace", MAX_TOKENS="3", MAX_VALUES="20")
    base = np.arange(8 * 4096).reshape(8, 4096)
    np.testing.assert_array_equal(values["layers.5.out"], base[:3, :20] + 5e5)
    np.testing.assert_array_equal(values["padded"], base[:3, :40:2])
    np.testing.assert_array_equal(values["weights.huge"], np.arange(20))


@needs_nvcc
@needs_gpu
def test_lack_of_device_memory_ends_the_trace_and_not_the_engine(program, tmp_path):
    done, trace, values = run([program], tmp_path / "trace", STAGING_MB="4000000")
    assert "out of memory" in done.stderr and "out of memory" in trace.damage
    assert not values


@needs_gpu
@pytest.mark.parametrize("staging", ["", "1"])
def test_the_recorder_copies_at_once_and_writes_later(tmp_path, monkeypatch, staging):
    monkeypatch.setenv("LAYERDIFF_STAGING_MB", staging)
    buffer = torch.empty(64, 1024, device="cuda", dtype=torch.bfloat16)
    before = torch.cuda.memory_allocated()
    with layerdiff.Recorder(tmp_path / "trace") as recorder, torch.cuda.stream(torch.cuda.Stream()):
        for step in range(30):
            torch.cuda._sleep(1_000_000)
            recorder.record(f"step{step}", buffer.fill_(step).T)
            buffer.fill_(-1)
            recorder.record(f"host{step}", torch.full((2,), step, dtype=torch.bfloat16))
            assert not staging or torch.cuda.memory_allocated() - before <= 1 << 20
        assert staging or not layerdiff.read_trace(tmp_path / "trace").records
    records = layerdiff.read_trace(tmp_path / "trace").records
    assert [record.name for record in records] == [f"{kind}{step}" for step in range(30) for kind in ("step", "host")]
    assert all((record.load() == index // 2).all() for index, record in enumerate(records))
    assert (records[0].type, records[0].shape) == ("bfloat16", (1024, 64))


@needs_gpu
def test_a_large_tensor_reaches_the_host_whole(tmp_path):
    values = torch.randn(3000, 7001, device="cuda").T
    with layerdiff.Recorder(tmp_path / "trace") as recorder:
        recorder.record("logits", values)
    np.testing.assert_array_equal(layerdiff.read_trace(tmp_path / "trace").records[0].load(), values.cpu().numpy())


@needs_gpu
def test_the_recorder_refuses_a_graph_capture(tmp_path):
    values = torch.ones(4, device="cuda")
    with layerdiff.Recorder(tmp_path / "trace") as recorder, torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = values * 2
        with pytest.raises(layerdiff.InputError, match="inside a CUDA graph"):
            recorder.record("embed", doubled)


@needs_gpu
@pytest.mark.parametrize("name", ["gpt2", "qwen2", "qwen3"])
def test_a_stock_layer_needs_no_copies_and_a_changed_one_gets_them(tmp_path, name):
    import transformers

    from engines import tiny_models

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models.build(name, tmp_path / "model")).cuda()

    def captured(folder):
        with layerdiff.capture_model(model, tmp_path / folder):
            model.generate(torch.arange(3, 30, device="cuda")[None], max_new_tokens=3, do_sample=False)
        return [(each.name, each.load().tobytes()) for each in layerdiff.read_trace(tmp_path / folder).records]

    def overwrite_input(module, inputs, output):
        inputs[0].zero_()

    borrowed = captured("stock")
    assert layerdiff.check(tmp_path / "stock", tmp_path / "model").verdict == "agrees"
    for module_name, module in model.named_modules():
        if module_name.endswith(".mlp"):
            module.register_forward_hook(overwrite_input)
    assert captured("changed") == borrowed
