"""Replay with --device cuda gives what the CPU gives. Without a GPU, PyTorch's CPU tensors stand in."""

import numpy as np
import pytest
import torch

import layerdiff
from engines import tiny_models
from engines.planted import FAULTS
from layerdiff.analysis.causes.candidates import list_suspects
from layerdiff.analysis.causes.suspect import changes_of
from layerdiff.card import replay_place
from layerdiff.card.arrays import CardArray, place
from layerdiff.faults.definition import Site
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.numerics.formats import BFLOAT16, FLOAT16, Q8_0
from layerdiff.numerics.precision import Precision
from layerdiff.numerics.rounding import Noise
from scoring import check, quantised, run_engine

RUN = Run.from_calls([range(3, 16), range(40, 46), [7], [9]])


@pytest.fixture
def allowing_tf32():
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    yield
    products.fp32_precision = before


def assigned(values, key, source):
    values = values.copy()
    values[key] = source(values)
    return values


def scattered(values):
    np.put_along_axis(values, np.zeros((2, 3, 1), int), 5, axis=-1)
    return values


EXPRESSIONS = [
    lambda x: 1 / (x * 2 + np.float32(1)),
    lambda x: x * np.float64(2) + np.arange(8),
    lambda x: (x > 0) * 3 / 2,
    lambda x: np.where(x > 0, x, -np.inf).max(axis=-1, keepdims=True),
    lambda x: (x > 0).mean(axis=0),
    lambda x: np.maximum(x, np.nan),
    lambda x: x[x > 9].max(initial=0),
    lambda x: x[1, :, [0, 2]],
    lambda x: x[:, (0, 0, 2)][..., ::-1][:, ::-1][::-1, 1],
    lambda x: x.swapaxes(0, 1).reshape(3, -1).T.take((3, 1), axis=0),
    lambda x: np.concatenate([x, np.zeros((1, 3, 8))]).clip(0, 1),
    lambda x: np.resize(x, (5, 11)),
    lambda x: np.sort(x, axis=1).cumsum(axis=-1),
    lambda x: x.view(np.uint32) >> 3,
    lambda x: FLOAT16.round(x * np.float32([1e-6, 1, 1e5, 1, 1, 1, 1, 1])),
    lambda x: Q8_0.round(x),
    lambda x: assigned(x, np.s_[:, 1:], lambda each: each[:, :-1]),
    lambda x: assigned(x, np.s_[..., ::-2], lambda each: 4),
    lambda x: np.add(x, 1, out=np.empty(x.shape, np.float32)),
    scattered,
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_array_on_the_card_behaves_as_numpy_does(expression, card):
    values = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)
    found = np.asarray(expression(place(values, card)))
    np.testing.assert_allclose(found, expression(values), rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "qwen3_moe"])
def test_the_card_draws_the_same_noise(name, tiny_model, card):
    model, wanted = layerdiff.load_model(tiny_model(name)), {"layers.0.out": RUN.positions}
    ((_, expected),) = Evaluator(model.graph, model.store, RUN).values(wanted, Noise(Precision(BFLOAT16), 2))
    with replay_place(model, "cuda", None, None) as placed:
        ((_, _, found),) = Evaluator(model.graph, placed.store, RUN).parts(wanted, Noise(Precision(BFLOAT16), 2))
    assert isinstance(found, CardArray)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


ON_GPU_TOO = [*tiny_models.NAMES, *tiny_models.MORE_NAMES, "Q4_0", "Q8_0"]


@pytest.mark.parametrize("name", ON_GPU_TOO if torch.cuda.is_available() else ["qwen2", "phi3"])
def test_every_suspect_computes_the_same(name, tiny_model, card):
    path = quantised(tiny_model("qwen2"), name) if name.startswith("Q") else tiny_model(name)
    model, wanted = layerdiff.load_model(path), {"layers.1.out": RUN.positions}
    graph, last = model.graph, model.graph["layers.1.out"]
    nodes = [node for node in graph if node.layer == 1]
    suspects = list_suspects(Site(last, last.operation, graph, model.store, RUN, onsets=(8,)), nodes, graph)
    suspects = [each.at(each.family.grid[0]) if each.family else each for each in suspects]
    variants = [changes_of([each], graph, [node.name for node in nodes]) for each in suspects]
    ((_, expected),) = Evaluator(graph, model.store, RUN).variants(wanted, variants)
    with replay_place(model, "cuda", None, None) as placed:
        ((_, found),) = Evaluator(graph, placed.store, RUN).variants(wanted, variants)
    assert len(suspects) > 200
    for suspect, here, there in zip(suspects, expected, found, strict=True):
        # A fault that rounds can turn a last bit's difference into one of its own steps, and a norm across a
        # call of one token divides values by themselves, however near zero.
        tolerance = 0.1 if suspect.fault.kind == "precision" or suspect.fault.id == "norm.axis" else 1e-3
        size = np.nan_to_num(np.abs(here), posinf=0).max()
        np.testing.assert_allclose(there, here, atol=tolerance * size, err_msg=suspect.fault.id)


@pytest.mark.parametrize(
    ("fault", "density"), [("kv_heads_tiled", "full"), ("rope_neighbours", "layers"), (None, "cut")]
)
def test_the_findings_are_the_same(fault, density, tiny_model, card, allowing_tf32):
    dump = run_engine(tiny_model("qwen2"), *([FAULTS[fault]] if fault else []))
    here, there = (check(dump, tiny_model("qwen2"), density, device=device) for device in ("cpu", "cuda"))
    assert there.verdict == here.verdict == ("diverges" if fault else "agrees")
    assert [(each.nodes, [cause.id for cause in each.causes]) for each in there.findings] == [
        (each.nodes, [cause.id for cause in each.causes]) for each in here.findings
    ]
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_weights_that_do_not_fit_are_sent_for_each_use(tiny_model, card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 20, 1 << 20))
    assert check(run_engine(tiny_model("gpt2")), tiny_model("gpt2"), device="cuda").verdict == "agrees"


def test_a_cluster_and_the_card_are_not_both_used(tiny_model):
    with pytest.raises(layerdiff.InputError, match="Give one of them"):
        replay_place(layerdiff.load_model(tiny_model("gpt2")), "cuda", None, "an address")
