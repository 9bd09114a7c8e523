"""The CPU's products against the gguf package's reading of the same bytes, on this CPU and on older ones."""

import os
import platform
import subprocess
import sys

import gguf
import numpy as np
import pytest

from engines import random_blocks
from layerdiff.engine.cpu.layouts import BLOCK_LAYOUTS, GROUP, WEIGHT_TYPES, pack, panel_bytes
from layerdiff.engine.cpu.native import kernel
from layerdiff.engine.cpu.products import QUANTISED_BYTES, product_kernel, quantise
from layerdiff.engine.cpu.target import FEATURES, PANEL

GGUF_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
OTHER_CPUS = {"x86-64": "", "haswell": "+avx2,+fma,+f16c", "skylake-avx512": "+avx2,+fma,+f16c,+avx512f,+avx512bw"}


def quantise_row(source, target, columns):
    quantise(source, target, columns)


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_a_product_equals_that_of_the_decoded_weights(type_name):
    random, columns, rows = np.random.default_rng(1), 512, 15
    stored_type = gguf.GGMLQuantizationType[GGUF_NAMES.get(type_name, type_name)]
    stored = random_blocks.encode(random.normal(0, 0.03, (PANEL + 5, columns)).astype(np.float32), stored_type)
    stored = stored.view(np.uint8)
    if type_name == "Q8_0":
        stored[0, 2:34], stored[1, 2:34] = 127, 128  # the extremes, at which 16-bit sums saturate
    panels = np.zeros((2, panel_bytes(type_name, columns)), np.uint8)
    pack(type_name, stored, panels)

    # Whole multiples of a step lose nothing when they are quantised, so every type must be exact to float32.
    codes = random.integers(-127, 128, (rows, columns // GROUP, GROUP))
    codes[..., 0], codes[0, 0] = 127, -127
    values = (codes * random.uniform(0.01, 1, (*codes.shape[:2], 1))).reshape(rows, -1).astype(np.float32)
    inputs = values
    if type_name in BLOCK_LAYOUTS:
        inputs = np.zeros((rows, columns // GROUP * QUANTISED_BYTES), np.uint8)
        kernel(quantise_row).ctypes(values.ctypes.data, inputs.ctypes.data, values.size)
    found = np.zeros((rows, 2, PANEL), np.float32)
    for index, panel in enumerate(panels):
        reading = panel.ctypes.data, columns, inputs.ctypes.data, inputs.strides[0]
        product_kernel(type_name).ctypes(*reading, found[:, index].ctypes.data, found.strides[0], rows)

    expected = values.astype(np.float64) @ gguf.dequantize(stored, stored_type).T
    np.testing.assert_allclose(found.reshape(rows, -1)[:, : PANEL + 5], expected, atol=3e-6 * np.abs(expected).max())


@pytest.mark.parametrize("cpu", OTHER_CPUS)
def test_the_same_holds_with_fewer_instructions(cpu):
    features = OTHER_CPUS[cpu]
    if platform.machine() != "x86_64" or not {each[1:] for each in features.split(",") if each} <= FEATURES:
        pytest.skip(f"this CPU cannot run code for {cpu}")
    script = (
        "import test_engine_kernels as tests\n"
        "for name in ('float16', 'Q8_0', 'Q6_K'): tests.test_a_product_equals_that_of_the_decoded_weights(name)"
    )
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
