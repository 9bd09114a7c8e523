"""The recorder takes each library's arrays as they are, and copies them at once."""

import os

import numpy as np
import pytest

from layerdiff import InputError, Recorder, read_trace

VALUES = np.arange(-6, 6, dtype=np.float32).reshape(3, 4) / 4  # exact in every type


def from_numpy(values, type_name):
    return values.astype(pytest.importorskip("ml_dtypes").bfloat16 if type_name == "bfloat16" else type_name)


def from_torch(values, type_name):
    torch = pytest.importorskip("torch")
    return torch.tensor(values, requires_grad=True).to(getattr(torch, type_name))


def from_jax(values, type_name):
    return pytest.importorskip("jax.numpy").asarray(values, dtype=type_name)


def from_mlx(values, type_name):
    mlx = pytest.importorskip("mlx.core")
    return mlx.array(values).astype(getattr(mlx, type_name))


def from_tinygrad(values, type_name):
    os.environ.setdefault("DEV", "PYTHON")  # the device that needs no compiler
    return pytest.importorskip("tinygrad").Tensor(values).cast(type_name)


@pytest.mark.parametrize("type_name", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("convert", [from_numpy, from_torch, from_jax, from_mlx, from_tinygrad])
def test_values_and_type_survive(convert, type_name, tmp_path):
    array = convert(VALUES, type_name)
    with Recorder(tmp_path / "trace") as recorder:
        recorder.begin_call(convert(np.float32([[5, 6, 7]]), "int32"))
        for name, view in {"whole": array, "turned": array.T, "cut": array[1:, ::2], "lazy": array * 2}.items():
            recorder.record(name, view)
    trace = read_trace(tmp_path / "trace")
    assert trace.calls == [[5, 6, 7]]
    for record, expected in zip(trace.records, (VALUES, VALUES.T, VALUES[1:, ::2], VALUES * 2), strict=True):
        assert record.type == type_name
        np.testing.assert_array_equal(record.load(), expected, strict=True)


def test_a_buffer_may_be_reused_and_the_recorder_left_open(tmp_path):
    buffer, recorder = VALUES.copy(), Recorder(tmp_path / "trace")
    recorder.record("embed", buffer)
    buffer[:] = 0
    np.testing.assert_array_equal(read_trace(tmp_path / "trace").records[0].load(), VALUES)
    recorder.close()


def test_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        Recorder(tmp_path)
