"""Large values are replayed and judged a few rows at a time, with the same result."""

import tracemalloc

import numpy as np
import pytest

import layerdiff
from engines.plain_engine import varied_calls
from engines.planted import FAULTS
from layerdiff.graph import plan
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from scoring import blamed, check, reproduced, run_engine


@pytest.fixture
def in_small_parts(monkeypatch):
    def switch():
        monkeypatch.setattr(plan, "_LARGEST_VALUE", 1)
        monkeypatch.setattr(plan, "_FEWEST_ROWS", 13)

    return switch


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_parts_give_the_values_of_the_whole(tiny_model, in_small_parts, name):
    model = layerdiff.load_model(tiny_model(name))
    run = Run.from_calls(varied_calls(512))
    evaluator = Evaluator(model.graph, model.store, run)
    asks = [{"logits": run.positions[3::7]}, {node.name: run.positions[node.width % 5 :: 2] for node in model.graph}]
    whole = [list(evaluator.values(wanted)) for wanted in asks]
    in_small_parts()
    assert len(list(evaluator.parts({"logits": run.positions}))) == 5
    for wanted, expected in zip(asks, whole, strict=True):
        for (name, values), (expected_name, expected_values) in zip(evaluator.values(wanted), expected, strict=True):
            assert name == expected_name
            np.testing.assert_allclose(values, expected_values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("fault", "density"),
    [(None, "full"), (None, "last_token"), ("position_zero_in_decode", "layers"), ("score_scale_7_percent", "full")],
)
def test_parts_give_the_report_of_the_whole(tiny_model, in_small_parts, fault, density):
    folder = tiny_model("qwen2")
    dump = run_engine(folder, *[FAULTS[fault]] if fault else [], rounding="float16_per_operation")
    whole = check(dump, folder, density)
    in_small_parts()
    parts = check(dump, folder, density)
    assert (parts.verdict, blamed(parts)) == ("diverges" if fault else "agrees", blamed(whole))
    assert [cause.id for cause in reproduced(parts)] == [cause.id for cause in reproduced(whole)]
    for one, other in zip(parts.nodes, whole.nodes, strict=True):
        assert (one.name, one.min, one.max) == (other.name, other.min, other.max)
        assert one.first_bad_position == other.first_bad_position
        assert (one.l2, one.linf) == pytest.approx((other.l2, other.linf), rel=0.05, abs=1e-4)


def test_last_tokens_are_matched_without_whole_score_matrices(tiny_model, in_small_parts):
    folder = tiny_model("llama")
    dump = run_engine(folder, calls=varied_calls(512, lengths=(1000,)))
    nodes = ["layers.0.attn", "layers.0.out", "layers.1.out", "logits"]
    trace = {"tokens": dump["tokens"]} | {f"t{index}": dump[name][-1:] for index, name in enumerate(nodes)}
    model = layerdiff.load_model(folder)
    in_small_parts()
    tracemalloc.start()
    report = layerdiff.check(trace, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report.verdict, [node.name for node in report.nodes]) == ("agrees", nodes)
    assert peak < 4 * dump["layers.0.scores"].nbytes  # the scores and probabilities of the two layers under way


def test_no_score_matrix_is_in_memory_whole(tiny_model, in_small_parts, tmp_path):
    folder = tiny_model("llama")
    dump = run_engine(folder, calls=varied_calls(512, lengths=(1400, 1)))
    kept = {name: dump[name] for name in ("tokens", "steps", "layers.0.scores", "layers.0.probs", "layers.0.attn")}
    np.savez(tmp_path / "trace.npz", **kept)
    model = layerdiff.load_model(folder)
    in_small_parts()
    tracemalloc.start()
    report = layerdiff.check(tmp_path / "trace.npz", model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.verdict == "agrees"
    assert peak < dump["layers.0.scores"].nbytes
