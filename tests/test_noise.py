"""Rounding that no captured format shows must not alarm, and must not excuse a small fault either."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import layerdiff
from engines.plain_engine import HEALTHY, Conventions, Engine, role_of, thin, varied_calls
from engines.planted import FAULTS
from engines.porting_mistakes import MISTAKES
from engines.rounding import round_to
from layerdiff.analysis.resemblance import resemblances
from layerdiff.inputs.default import default_run
from porting import thinned, traced
from scoring import blamed, quantised, reproduced, run_engine


def only(dump, *roles):
    return {name: values for name, values in dump.items() if role_of(name) in ("tokens", "steps", *roles)}


def run_with(folder, name, change, rounding="float32", length=40):
    """The dump of an engine that applies `change` to one node before it stores it."""

    class Changed(Engine):
        def keep(self, role, values):
            return super().keep(role, change(values) if self.node_name(role) == name else values)

    return Changed(folder, HEALTHY[rounding]).run(varied_calls(400, lengths=[length]))


def unsearched(dump, folder):
    """No verdict here may rest on the search for causes, which can run out of time."""
    return layerdiff.check(dump, folder, budget=0)


@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.parametrize("working", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("role", ["out", "logits"])
def test_the_working_type_behind_float32_values(tiny_model, role, working, length):
    rounding = working if working == "float32" else f"{working}_wide_residual"
    dump = run_engine(tiny_model("qwen2"), rounding=rounding, calls=varied_calls(400, lengths=[length]))
    report = unsearched(only(dump, role), tiny_model("qwen2"))
    assert (report.verdict, report.precision) == ("agrees", working)


def test_one_narrow_branch_is_not_the_working_type(tiny_model):
    dump = run_engine(tiny_model("llama"), FAULTS["down_sum_kept_in_float16"])
    assert unsearched(only(dump, "attn_residual", "out"), tiny_model("llama")).verdict != "agrees"


def test_tf32_from_the_last_logits_of_a_real_model(smollm_folder):
    dump = run_engine(smollm_folder, rounding="float32_tf32", calls=varied_calls(400, lengths=[4]))
    assert unsearched(thin(dump, "last_logits"), smollm_folder).verdict == "agrees"


def test_one_exact_match_proves_a_cache_on_sixteen_values(tiny_model):
    dump = run_engine(tiny_model("llama"), rounding="float32_float16_cache", calls=[[7]])
    report = unsearched(thin(only(dump, "out"), "cut"), tiny_model("llama"))
    assert (report.verdict, report.precision) == ("agrees", "float32, float16 cache")


@pytest.mark.parametrize(("length", "verdict"), [(128, "diverges"), (2, "inconclusive")])
def test_an_error_of_the_size_of_rounding_without_its_pattern(tiny_model, length, verdict):
    dump = run_with(tiny_model("llama"), "layers.1.ffn_out", lambda values: values * 1.002, length=length)
    assert unsearched(only(dump, "logits"), tiny_model("llama")).verdict == verdict


def test_a_shift_of_all_logits_is_no_pattern():
    generator = np.random.default_rng(0)
    errors = generator.standard_normal((200, 1, 256)) + 30 * generator.standard_normal((200, 1, 1))
    error, others, draws, places = errors[0], errors[1:72], errors[72:], np.zeros(1, int)
    assert max(each.significance for each in resemblances(error, others, draws, places)) < 4
    assert resemblances(error + others[0], others[:1], draws, places)[0].significance > 6


@pytest.mark.parametrize("role", ["attn_norm", "v", "ffn_out"])
def test_one_percent_in_bfloat16(tiny_model, role):
    dump = run_with(tiny_model("llama"), f"layers.2.{role}", lambda values: values * 1.01, "bfloat16_per_operation")
    assert blamed(unsearched(dump, tiny_model("llama"))) == {f"layers.2.{role}"}


def test_one_faint_row_is_not_taken_for_partial_sums(tiny_model):
    factors = np.where(np.arange(40) == 17, 1.05, 1)[:, None].astype(np.float32)
    dump = run_with(tiny_model("llama"), "layers.2.ffn_out", lambda values: values * factors, "bfloat16_per_operation")
    report = unsearched(dump, tiny_model("llama"))
    assert blamed(report) == {"layers.2.ffn_out"} and not any("Partial sums" in note for note in report.notes)


@pytest.mark.parametrize("length", [1, 12])
@pytest.mark.parametrize("conventions", [Conventions(False, "weights"), Conventions(True, "q_rope")])
def test_a_moved_score_scale(tiny_model, conventions, length):
    folder, calls = tiny_model("qwen3"), varied_calls(400, lengths=[length])
    dump = run_engine(folder, rounding="bfloat16_unfused", conventions=conventions, calls=calls)
    scattered = {name: dump[name] for name in ("tokens", "layers.2.q_rope", "layers.3.out")}
    for trace in (dump, scattered):
        assert unsearched(trace, folder).verdict == "agrees"


@pytest.mark.parametrize("factor", [np.log2(np.e), 32**0.5])
def test_scores_in_other_units_are_right_only_if_the_softmax_knows(tiny_model, factor):
    folder, factor = tiny_model("llama"), np.float32(factor)
    dump = run_engine(folder)
    dump |= {name: values * factor for name, values in dump.items() if role_of(name) == "scores"}
    assert unsearched(dump, folder).verdict == "agrees"
    wrong = run_with(folder, "layers.0.scores", lambda values: values * factor)
    assert blamed(unsearched(wrong, folder)) == {"layers.0.scores"}


def test_queries_that_are_scaled_twice(tiny_model):
    dump = run_with(tiny_model("llama"), "layers.0.q_rope", lambda values: values / np.float32(32**0.5))
    assert blamed(unsearched(dump, tiny_model("llama"))) == {"layers.0.q_rope"}


def test_activations_in_larger_blocks_than_the_weights(tiny_model):
    class OneScaleForARow(Engine):
        def linear(self, role, inputs):
            step = np.abs(inputs).max(axis=1, keepdims=True) / 127
            return super().linear(role, np.rint(inputs / step) * step)

        def gated(self, gate, up):  # an outlier, as real models have
            return super().gated(gate, up) + np.where(np.arange(352) == 3, 100, 0).astype(np.float32)

    file = quantised(tiny_model("llama"), "Q8_0")
    dump = OneScaleForARow(tiny_model("llama"), gguf=file).run(varied_calls(400))
    report = unsearched(only(dump, "ffn_act", "ffn_out"), file)
    assert {node.status for node in report.nodes if node.name.endswith("ffn_out")} == {"agrees"}
    assert any("in blocks of" in note for note in report.notes)


def test_a_naive_sum_over_the_vocabulary(smollm_folder):
    logits = np.full((1, 49152), -17, np.float32) + np.linspace(0, 0.3, 49152, dtype=np.float32)
    logits[0, 0] = 0
    weights = np.exp(logits)
    for total, wrong in ((np.cumsum(weights)[-1], False), (np.float32(1.05), True)):
        trace = {"tokens": np.array([5]), "logits": logits, "token_probs": weights / total}
        assert ("token_probs" in blamed(unsearched(trace | {"final_norm": logits[:, :576]}, smollm_folder))) == wrong


def test_swapped_experts_from_bfloat16_logits(tiny_model):
    folder = tiny_model("mixtral")
    trace = traced(folder, MISTAKES["two_experts_swapped_in_layer_2"], dtype="bfloat16")
    assert unsearched(thinned(trace, "logits"), folder).verdict == "diverges"


def test_unrelated_logits_never_agree_however_large_the_noise(tiny_model):
    """One token of a mixture in bfloat16 can have several near ties, and then noise as large as its values."""
    reports = [
        unsearched({"tokens": ids, "logits": logits}, tiny_model("mixtral"))
        for seed in range(24)
        for ids in varied_calls(512, seed, lengths=[20])
        for logits in [round_to(np.random.default_rng(seed).standard_normal((1, 512)), "bfloat16")]
    ]
    assert {report.verdict for report in reports} == {"diverges", "inconclusive"}


def test_a_faint_error_on_more_rows_than_the_search_uses(tiny_model):
    generator = np.random.default_rng(0)

    def shaken(values):
        return values * (1 + 3e-4 * generator.normal(size=values.shape)).astype(np.float32)

    dump = run_with(tiny_model("llama"), "layers.0.ffn_up", shaken, length=200)
    assert blamed(layerdiff.check(only(dump, "ffn_norm", "ffn_up"), tiny_model("llama"))) == {"layers.0.ffn_up"}


@pytest.mark.parametrize("rounding", ["float32_tf32", "float32_truncated_tf32"])
def test_tf32_rounds_a_captured_cache_as_it_reads_it(tiny_model, tmp_path, rounding):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.bias"][15] = 300  # the slowest RoPE band, so all keys share it
    save_file(weights, folder / "model.safetensors")
    dump = only(run_engine(folder, rounding=rounding), "q_rope", "k_cache", "v_cache", "attn")
    assert layerdiff.check(dump, folder, precision="tf32", budget=0).verdict == "agrees"


def test_a_small_fault_that_faintly_resembles_rounding_is_named(smollm_folder):
    calls = default_run(layerdiff.load_model(smollm_folder), 48).as_calls()
    dump = run_engine(smollm_folder, FAULTS["epsilon_1e-6_for_1e-5"], calls=calls)
    report = layerdiff.check(thin(dump, "logits"), smollm_folder, budget=600)
    assert [cause.id for cause in reproduced(report)] == ["norm.epsilon"]
