"""The CUDA kernels against NumPy. Without a GPU, Triton interprets them."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from engines import random_blocks
from layerdiff.engine.cuda.functions import ACTIVATIONS, Scaling
from layerdiff.engine.cuda.launching import constant
from layerdiff.engine.cuda.matrices import WEIGHT_TYPES, pack
from layerdiff.engine.cuda.projection import Product, Projection
from layerdiff.engine.cuda.sampling import CardSampler, filtered
from layerdiff.engine.cuda.tiles import widen
from layerdiff.engine.sampler import InferenceFailed, Sampler
from layerdiff.graph import operations
from layerdiff.numerics.sampling import Filters, softmax

GGUF_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
RANDOM = np.random.default_rng(1)


def random_matrix(type_name, outputs, columns, device):
    """It as the card holds it, and as the gguf package reads the same bytes."""
    stored_type = gguf.GGMLQuantizationType[GGUF_NAMES.get(type_name, type_name)]
    stored = random_blocks.encode(RANDOM.normal(0, 0.03, (outputs, columns)).astype(np.float32), stored_type)
    stored = stored.view(np.uint8)
    return pack(type_name, torch.from_numpy(stored).to(device)), gguf.dequantize(stored, stored_type)


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_weights_decode_exactly_and_multiply(type_name, card):
    matrix, weights = random_matrix(type_name, 13, 768, card)
    np.testing.assert_array_equal(widen(matrix, 3, 13).cpu(), weights[3:])
    assert sum(part.nbytes for part in matrix if torch.is_tensor(part)) <= 128 * 768 * 4.7 / 8 or "Q4" not in type_name

    products = (Product(matrix, None, None),)
    for rows, operand_type, tolerance in ((1, torch.float32, 2e-6), (3, torch.float16, 2e-3)):
        values = RANDOM.normal(size=(rows, 768)).astype(np.float32)
        (found,) = Projection(Scaling(), products, None, operand_type, torch.float32)(torch.tensor(values, device=card))
        expected = values.astype(np.float64) @ weights.T
        np.testing.assert_allclose(found.cpu(), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_a_gated_product_after_a_layer_norm(function, card):
    (gate, gate_weights), (up, up_weights) = (random_matrix("float32", 7, 2400, card) for _ in range(2))
    values, weight, bias = RANDOM.normal(1, 1, (3, 2400)).astype(np.float32)
    norm = Scaling(torch.tensor(weight, device=card), torch.tensor(bias, device=card), constant(0.1), constant(True))
    products = Product(gate, None, None), Product(up, None, constant(2.0))
    (found,) = Projection(norm, products, function, torch.float32, torch.float32)(
        torch.tensor(values, device=card)[None]
    )

    normal = (values - values.mean()) / np.sqrt(values.var(dtype=np.float64) + 0.1) * weight + bias
    expected = (
        operations.ACTIVATIONS[function](gate_weights @ normal, np.asarray) * 2 * np.tanh(up_weights @ normal / 2)
    )
    np.testing.assert_allclose(found.cpu()[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    "filters",
    [
        Filters(1.3, 0.7),
        Filters(top_k=5),
        Filters(top_p=0.8),
        Filters(top_p=0),
        Filters(min_p=0.1),
        Filters(0.5, 2, 40, 0.9, 0.02),
    ],
)
def test_filters_keep_what_the_host_keeps(filters, card):
    logits, seen = RANDOM.normal(0, 2, 500).round(1).astype(np.float32), RANDOM.random(500) < 0.2
    found = softmax(filtered(torch.tensor(logits, device=card), filters, torch.tensor(seen, device=card)).cpu().numpy())
    np.testing.assert_allclose(found, filters.probabilities(logits, np.flatnonzero(seen)), rtol=1e-4)


def choices(logits, filters, count, device):
    sampler, state = CardSampler(len(logits), count, device), torch.zeros(2, dtype=torch.int32, device=device)
    sampler.begin(Sampler(filters, 0, []))
    for _ in range(count):
        sampler.advance(torch.tensor(logits, dtype=torch.float32, device=device), filters, state[:1], state[1:])
    assert state[1].item() == count
    return [sampler.token_at(position) for position in range(1, count + 1)]


def test_the_card_takes_the_first_largest_logit_and_refuses_nan(card):
    logits = np.zeros(2500)
    logits[[1100, 1500, 2400]] = 3
    assert choices(logits, Filters(temperature=0), 1, card) == [1100]
    assert choices(logits, Filters(2, 0), 3, card) == [1100, 1500, 2400]
    logits[2499] = np.nan
    with pytest.raises(InferenceFailed):
        choices(logits, Filters(temperature=0), 1, card)


def test_draws_follow_the_probabilities(card):
    chances, count = np.array([0.7, 0.05, 0.25]), 4000 if card.type == "cuda" else 40
    counts = np.bincount(choices(np.log(chances), Filters(), count, card), minlength=3)
    assert (np.abs(counts - count * chances) < 3.5 * np.sqrt(count * chances * (1 - chances))).all()


COMPILE = """
import sys, pytest, without_gpu, layerdiff
patch = pytest.MonkeyPatch()
without_gpu.use_the_cpu(patch)
kernels = without_gpu.only_compile(patch)
layerdiff.generate(sys.argv[1], [3] * 300, device="cuda", max_tokens=2, temperature=1, ignore_eos=True)
print(*{kernel.name for kernel in kernels.values()})
"""


def test_every_kernel_compiles_for_a_gpu(tiny_model, tmp_path):
    from engines import gguf_files

    model = gguf_files.convert(tiny_model("qwen3"), tmp_path / "model.gguf", "Q8_0")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", COMPILE, model], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"_project_row", "_project_rows", "_attend_row", "_attend_rows", "_merge"} < set(done.stdout.split())
