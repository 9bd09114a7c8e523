"""Traces of every shape are understood, and those that do not belong to the model are refused."""

import numpy as np
import pytest

import layerdiff
from engines.planted import FAULTS
from scoring import check, quantised, run_engine


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen2")


@pytest.fixture
def dump(folder):
    return run_engine(folder)


def only(dump, *names):
    return {name: dump[name] for name in ("tokens", "steps", *names)}


@pytest.mark.parametrize(
    "reshape",
    [
        lambda values: values[None],
        lambda values: values.reshape(-1),
        lambda values: values.reshape(64, 4, -1),
        lambda values: values.reshape(64, 4, -1).swapaxes(0, 1)[None],
        lambda values: values[-1],
        lambda values: values[-1:, :10],
        lambda values: values.astype(np.float64),
    ],
)
def test_shapes(folder, dump, reshape):
    trace = only(dump) | {"layers.1.q_rope": reshape(dump["layers.1.q_rope"])}
    assert layerdiff.check(trace, folder).verdict == "agrees"
    trace["layers.1.q_rope"] = reshape(dump["layers.1.q_rope"] * 1.01)
    assert layerdiff.check(trace, folder, budget=0).verdict == "diverges"


def test_one_wrong_value_is_found(folder, dump):
    dump["layers.2.ffn_up"][40, 17] *= 1.01
    report = layerdiff.check(only(dump, "layers.2.ffn_norm", "layers.2.ffn_up"), folder)
    (row,) = (node for node in report.nodes if node.status == "diverges")
    assert (row.name, row.first_bad_position, row.first_bad_channel) == ("layers.2.ffn_up", 40, 17)


def test_nan_is_a_fault_where_it_starts_and_no_agreement_after(folder, dump):
    names = list(dump)
    for name in names[names.index("layers.2.ffn_out") :]:
        if name not in ("tokens", "steps"):
            dump[name] = dump[name] * np.nan
    report = layerdiff.check(dump, folder)
    assert [finding.nodes for finding in report.findings] == [["layers.2.ffn_out"]]
    assert {node.status for node in report.nodes if node.name.startswith("layers.3")} == {"unjudged"}


def test_nothing_after_an_unexplained_cut_tensor_is_blamed(folder):
    report = check(run_engine(folder, FAULTS["relu_in_layer_1"]), folder, "cut", budget=0)
    assert [finding.nodes for finding in report.findings] == [["layers.1.ffn_act"]]
    assert report.nodes[-1].status == "unjudged"


def test_inconclusive(folder, dump):
    assert layerdiff.check(only(dump, "embed"), folder).verdict == "inconclusive"
    strangers = {f"t{index}": np.roll(dump["embed"], 1) + index + 1 for index in range(3)}
    report = layerdiff.check(only(dump, "logits") | strangers, folder)
    assert report.verdict == "inconclusive"
    assert any("t0" in gap for gap in report.gaps)


def test_declared_precision_overrides(folder):
    dump = run_engine(folder, rounding="bfloat16_wide_residual")
    assert check(dump, folder, "logits", precision="bf16").notes == []
    assert check(dump, folder, "logits", precision="float32").verdict != "agrees"


@pytest.mark.parametrize("density", ["full", "layers", "logits"])
@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_quantised_engine_against_the_originals(folder, type_name, density):
    with pytest.raises(layerdiff.InputError, match="quantised weights"):
        check(run_engine(folder, model=quantised(folder, type_name)), folder, density)


@pytest.mark.parametrize("density", ["full", "layers"])
def test_trace_of_another_model(tiny_model, density):
    with pytest.raises(layerdiff.InputError, match=r"model that the engine ran|model and the tokens"):
        check(run_engine(tiny_model("llama"), calls=[list(range(40))]), tiny_model("qwen2"), density)
