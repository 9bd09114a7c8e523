"""`diff`, on the plain engine's runs and on arrays made for the purpose."""

import json

import numpy as np
import pytest

import layerdiff
from engines.plain_engine import CONVENTIONS, HEALTHY, Engine, thin, varied_calls
from engines.planted import FAULTS

CALLS = varied_calls(512, lengths=(20, 1, 1))


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("qwen2")


@pytest.fixture(scope="module")
def healthy(folder):
    return Engine(folder).run(CALLS)


@pytest.fixture
def arrays():
    generator = np.random.default_rng(0)
    return {f"step{n}": generator.normal(size=(32, 32)).astype(np.float32) for n in (9, 10, 3, 4, 5, 6, 7, 1)}


def saved(path, arrays):
    np.savez(path, **arrays)
    return path


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_engines_agree(folder, healthy, name):
    dump = Engine(folder, HEALTHY[name]).run(CALLS)
    # No value shows TF32, or a narrow cache that was not recorded.
    hidden = {
        "float32_tf32": "tf32",
        "float32_truncated_tf32": "tf32",
        "float32_float16_cache": "f16",
        "float32_bfloat16_cache": "bf16",
    }
    for density in ("full", "layers", "last_logits", "last_token"):
        wide = "wide_residual" in name and density == "last_logits"
        precision = name.partition("_")[0] if wide else hidden.get(name) if density != "full" or "tf" in name else None
        report = layerdiff.diff(thin(dump, density), healthy, precision=precision)
        assert report.verdict == "agrees", report


@pytest.mark.parametrize(
    "name", ["neighbour_pairs", "masked_scores_infinite", "masked_scores_finite", "padded_vocabulary"]
)
def test_conventions_agree(folder, healthy, name):
    assert layerdiff.diff(Engine(folder, conventions=CONVENTIONS[name]).run(CALLS), healthy).verdict == "agrees"


@pytest.mark.parametrize(
    ("fault", "rounding", "node"),
    [
        ("rope_neighbours_in_layer_1", "bfloat16_fused", "layers.1.q_rope"),
        ("score_scale_7_percent", "float16_fused", "layers.0.scores"),
        ("position_zero_in_decode", "float32", "layers.0.q_rope"),
        ("final_norm_skipped", "float32", "final_norm"),
    ],
)
def test_the_first_divergence_is_at_the_fault(folder, healthy, fault, rounding, node):
    dump = Engine(folder, HEALTHY[rounding], [FAULTS[fault]]).run(CALLS)
    report = layerdiff.diff(dict(sorted(dump.items())), healthy)
    assert (report.pairs[0].first_divergence, report.pairs[0].onset, report.findings[0].nodes) == (node, "jump", [node])


def test_calls_are_lined_up_with_whole_runs(healthy, tmp_path):
    with layerdiff.Recorder(tmp_path / "trace") as recorder:
        for step, ids in enumerate(CALLS):
            rows = np.flatnonzero(healthy["steps"] == step)
            recorder.begin_call(ids)
            recorder.record("layers.0.q", healthy["layers.0.q"][rows].reshape(1, len(rows), 4, -1).swapaxes(1, 2))
            recorder.record("layers.0.probs", healthy["layers.0.probs"][:, rows, : rows[-1] + 1])
            recorder.record("logits", healthy["logits"][rows[-1]] * (1 + (step == 2)))
    q, probs, logits = layerdiff.diff(tmp_path / "trace", healthy).pairs[0].tensors
    assert (q.error, probs.error, logits.status, logits.first_mismatch.index[0]) == (0, 0, "diverges", 21)


def test_the_figures(arrays):
    changed = arrays["step3"].copy()
    changed[5, 7] += 3
    changed[9, 1] -= 4
    pair = layerdiff.diff(arrays | {"step3": changed}, arrays).pairs[0]
    assert [tensor.name for tensor in pair.tensors] == list(arrays)
    tensor = pair.tensors[2]
    relative = np.linalg.norm(changed - arrays["step3"], axis=1) / np.linalg.norm(arrays["step3"], axis=1)
    expected = (5, 4, 7 / 1024, np.sqrt(np.mean(relative**2)), changed.min(), changed.max(), changed.mean())
    assert (
        tensor.l2,
        tensor.linf,
        tensor.mean_difference,
        tensor.error,
        *vars(tensor.spreads[0]).values(),
    ) == pytest.approx(expected, rel=1e-4)
    assert tensor.first_mismatch.index == [5, 7]


@pytest.mark.parametrize("shape", [(3, 100_000), (2_200_000,), (700, 500)])
def test_one_wrong_value_in_a_large_file(shape, tmp_path):
    values = np.random.default_rng(0).random(shape, np.float32)
    changed = values.copy()
    changed.flat[-2] += 0.1
    (tensor,) = (
        layerdiff.diff(saved(tmp_path / "a.npz", {"x": changed}), saved(tmp_path / "b.npz", {"x": values}))
        .pairs[0]
        .tensors
    )
    assert tensor.status == "diverges" and tensor.first_mismatch.index == list(np.unravel_index(values.size - 2, shape))


def test_drift(arrays):
    noise = np.random.default_rng(1).normal(size=(32, 32))
    drifting = {name: values + noise * 1e-5 * 2.5**n for n, (name, values) in enumerate(arrays.items())}
    report = layerdiff.diff(drifting, arrays)
    assert report.pairs[0].onset == "drift" and "gradual drift" in report.findings[0].title


@pytest.mark.parametrize("type_name", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (np.transpose, "transposed"),
        (lambda x: x[:, np.random.default_rng(1).permutation(32)], "permuted: the columns"),
        (lambda x: x[::-1], "permuted: the rows"),
        (lambda x: x * 0.125, "scaled by 0.125"),
        (lambda x: x + 1, "shifted in value by +1"),
        (lambda x: np.roll(x, 1, axis=0), "shifted later by 1 row"),
        (lambda x: np.roll(x, -2, axis=1), "shifted earlier by 2 columns"),
        (lambda x: np.roll(x, 45), "shifted later by 45 values"),
        (np.zeros_like, "all zeros"),
        (lambda x: np.random.default_rng(1).normal(size=x.shape), ""),
    ],
)
def test_relations(arrays, change, words, type_name):
    changed = {name: (change(each) if name == "step4" else each).astype(type_name) for name, each in arrays.items()}
    report = layerdiff.diff(changed, arrays)
    relation = report.pairs[0].tensors[3].relation
    assert relation.startswith(words) and bool(relation) == bool(words) and words in report.findings[0].title


def test_shapes_and_tensors_on_one_side(arrays):
    wide = arrays["step1"].reshape(16, 64)
    first = arrays | {"step5": arrays["step5"][:, :31], "step6": arrays["step6"][:31], "step1": wide.T, "mine": wide}
    report = layerdiff.diff(first, arrays | {"step1": wide, "theirs": wide * 2})
    assert [(finding.nodes, finding.title[:14]) for finding in report.findings] == [
        (["step5", "step6", "step1"], "Shape mismatch")
    ]
    assert report.pairs[0].tensors[-1].relation == "transposed"
    assert report.pairs[0].only_in == {"A": ["mine"], "B": ["theirs"]} and "only in A: mine" in report.gaps[0]


def test_nothing_in_common_is_inconclusive_until_it_is_named(arrays):
    other = {name.replace("step", "blk"): values for name, values in arrays.items()}
    assert layerdiff.diff(arrays, other).exit_status == 3
    assert layerdiff.diff(arrays, other, names={"blk{N}": "step{N}"}).exit_status == 0


@pytest.mark.parametrize("limits", [{}, {"atol": 1e9}])
def test_nan_never_agrees_and_equal_masks_do(limits):
    masked, spoilt = np.array([1.1, -np.inf, -3e38], np.float32), np.array([1.1, np.nan, 0], np.float32)
    assert layerdiff.diff({"x": masked}, {"x": masked}, **limits).verdict == "agrees"
    assert layerdiff.diff({"x": spoilt}, {"x": spoilt}, **limits).verdict == "diverges"
    assert layerdiff.diff({"x": np.nan_to_num(masked)}, {"x": masked}, **limits).verdict == "diverges"


def test_printed_digits_weigh_more_in_a_small_row(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32) * np.float32([[0.003], [0.1], [0.1]])
    lines = (f"hidden tok {row}: {' '.join(f'{each:.4f}' for each in values[row])}\n" for row in range(3))
    (tmp_path / "log").write_text("".join(lines))
    assert layerdiff.diff(tmp_path / "log", {"hidden": values}, precision="f32").verdict == "agrees"
    assert layerdiff.diff(tmp_path / "log", {"hidden": values + 0.001}, precision="f32").verdict == "diverges"


def test_integers_must_be_equal():
    assert layerdiff.diff({"ids": np.array([5, 100_001])}, {"ids": np.array([5, 100_000])}).verdict == "diverges"


def test_fixed_limits(arrays, cli, tmp_path):
    paths = saved(tmp_path / "a.npz", {k: v * 1.001 for k, v in arrays.items()}), saved(tmp_path / "b.npz", arrays)
    statuses = {(): 1, ("--rtol", 0.002): 0, ("--rtol", 5e-4): 1, ("--atol", 0.01): 0, ("--atol", 1e-3): 1}
    statuses |= {("--precision", "f16"): 0, ("--atol", -1): 2, ("--precision", "f7"): 2}
    assert {options: cli("diff", *paths, *options).status for options in statuses} == statuses
    assert cli("diff", paths[0]).status == 2
    tensor = layerdiff.diff(*paths, atol=1e-3).pairs[0].tensors[0]
    assert tensor.mismatches == np.count_nonzero(~np.isclose(arrays["step9"] * 1.001, arrays["step9"], 0, 1e-3))


def test_the_odd_one_out(folder, healthy, cli, tmp_path):
    def engine(name, rounding, *faults):
        return saved(
            tmp_path / f"{name}.npz", Engine(folder, HEALTHY[rounding], [FAULTS[f] for f in faults]).run(CALLS)
        )

    paths = [
        engine("reference", "float32", "kv_heads_tiled"),
        engine("a", "float16_fused"),
        engine("b", "bfloat16_fused"),
    ]
    outcome = cli("diff", *paths, "--report", tmp_path / "r.json", "--report", tmp_path / "r.md")
    report = json.loads((tmp_path / "r.json").read_text())
    assert outcome.status == 1 and "the odd one out is A" in outcome.out and "differ at layers.0.scores" in outcome.out
    assert report["odd_one_out"] == str(paths[0]) and report["findings"][0]["nodes"] == ["layers.0.scores"]
    assert "| layers.3.out | agrees |" in (tmp_path / "r.md").read_text()
    assert layerdiff.diff(*paths[1:], healthy).verdict == "agrees"
    split = layerdiff.diff(paths[0], paths[0], *paths[1:])
    assert split.verdict == "diverges" and split.odd_one_out is None


def test_layers_counted_from_one_are_recounted_where_their_values_say_so(healthy):
    def outputs(layers, shift=0):
        return {f"layers.{layer + shift}.out": healthy[f"layers.{layer}.out"] for layer in layers}

    report = layerdiff.diff(outputs(range(4), shift=1), outputs(range(4)))
    assert (report.verdict, len(report.pairs[0].tensors)) == ("agrees", 4)
    assert "A counts its layers from 1" in str(report)
    overlapping = layerdiff.diff(outputs(range(1, 4)), outputs(range(3)))
    assert not overlapping.findings and "from 1" not in str(overlapping)
