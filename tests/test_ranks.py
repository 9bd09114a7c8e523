"""Dumps of a tensor-parallel engine."""

import numpy as np
import pytest
import torch

import layerdiff
from engines.plain_engine import HEALTHY, thin, varied_calls
from engines.planted import FAULTS
from engines.tensor_parallel import Rank, run_ranks
from layerdiff.errors import InputError

CALLS = varied_calls(512, lengths=(13, 1, 1))


def causes(report):
    return [[cause.id for cause in finding.proven] for finding in report.findings]


@pytest.mark.parametrize(
    ("name", "size", "rounding", "behaviour"),
    [
        ("llama", 2, "float32", {}),
        ("qwen3", 4, "bfloat16_fused", {}),
        ("qwen2", 4, "bfloat16_fused", {"dumps_partials": False, "sums_in_own_order": True}),
        ("gpt2", 4, "bfloat16_fused", {}),
        ("gpt2", 2, "float32", {"bias": "after the sum"}),
    ],
)
def test_healthy_ranks_agree(tiny_model, name, size, rounding, behaviour):
    dumps = run_ranks(tiny_model(name), size, CALLS, HEALTHY[rounding], **behaviour)
    report = layerdiff.check(dumps, tiny_model(name))
    assert report.verdict == "agrees", report
    assert {node.name for node in report.nodes} == dumps[0].keys() - {"tokens", "steps"}
    assert ("summed: attn_out, ffn_out" in report.notes[0]) == behaviour.get("dumps_partials", True)


@pytest.mark.parametrize(
    ("density", "roles", "layers"),
    [("full", ["attn_out"], None), ("layers", ["ffn_out"], [2]), ("layers", ["attn_out", "ffn_out"], None)],
)
def test_a_missing_all_reduce_is_named(tiny_model, density, roles, layers):
    def reduces(self, role):
        return role not in roles or self.layer not in (layers or range(4))

    dumps = run_ranks(tiny_model("llama"), 2, CALLS, HEALTHY["bfloat16_fused"], reduces=reduces)
    report = layerdiff.check([thin(dump, density) for dump in dumps], tiny_model("llama"))
    assert causes(report) == [["missing_or_extra_op.all_reduce"]]
    assert (report.findings[0].causes[0].params["after"], report.findings[0].scope.layers) == (roles, layers)
    assert "logits" not in {node.name for node in report.nodes}


def test_ranks_that_have_parted_get_a_page_and_never_pass(tiny_model, tmp_path):
    dumps = run_ranks(tiny_model("llama"), 2, CALLS, reduces=lambda self, role: False)
    options = {"allow": "missing_or_extra_op.all_reduce", "report": tmp_path / "page.html"}
    assert layerdiff.check(dumps, tiny_model("llama"), **options).verdict == "inconclusive"
    assert "An all-reduce is missing" in (tmp_path / "page.html").read_text()


def test_a_missing_all_reduce_is_named_from_shares_of_the_logits(tiny_model):
    dumps = run_ranks(tiny_model("llama"), 2, CALLS, reduces=lambda self, role: role != "attn_out")
    report = layerdiff.check([thin(dump, "logits") for dump in dumps], tiny_model("llama"), budget=0)
    assert [cause.params for finding in report.findings for cause in finding.proven] == [{"after": ["attn_out"]}]


@pytest.mark.parametrize("partials", [True, False])
def test_a_bias_on_every_rank_is_named(tiny_model, partials):
    dumps = run_ranks(tiny_model("gpt2"), 4, CALLS, bias="every rank", dumps_partials=partials)
    report = layerdiff.check(dumps, tiny_model("gpt2"))
    assert causes(report) == [["bias.multiple"]]
    assert "each of the 4 ranks" in report.findings[0].title


def test_a_bias_that_no_rank_adds_is_not_supplied(tiny_model):
    dumps = run_ranks(tiny_model("gpt2"), 2, CALLS, bias="never")
    assert causes(layerdiff.check(dumps, tiny_model("gpt2"))) == [["bias.missing"]]


def test_a_rank_with_a_wrong_copy_is_named(tiny_model):
    def epsilon(self, role):
        return 1e-2 if (self.rank, self.layer, role) == (1, 1, "ffn_norm") else Rank.epsilon(self, role)

    report = layerdiff.check(run_ranks(tiny_model("llama"), 2, CALLS, epsilon=epsilon), tiny_model("llama"))
    (finding,) = report.findings
    assert (causes(report), finding.nodes, finding.scope.ranks) == ([["norm.epsilon"]], ["layers.1.ffn_norm"], [1])


def test_a_fault_in_one_share_names_its_rank(tiny_model):
    def parameter(self, role, part="weight"):
        values = Rank.parameter(self, role, part)
        return np.roll(values, len(values) // 2, 0) if (role, part, self.rank) == ("ffn_up", "weight", 1) else values

    report = layerdiff.check(run_ranks(tiny_model("llama"), 2, CALLS, parameter=parameter), tiny_model("llama"))
    assert [finding.scope.ranks for finding in report.findings] == [[1]]


def test_a_fault_of_all_ranks_is_one_finding(tiny_model):
    dumps = run_ranks(tiny_model("llama"), 2, CALLS, faults=lambda rank: [FAULTS["score_scale_7_percent"]])
    report = layerdiff.check(dumps, tiny_model("llama"))
    assert (causes(report), report.findings[0].scope.ranks) == ([["scale.constant"]], None)


def test_sglangs_ranks_with_fused_projections(tiny_model, tmp_path):
    for rank, dump in enumerate(run_ranks(tiny_model("qwen2"), 4, CALLS[:1])):
        modules = {"self_attn.qkv_proj": "q k v", "self_attn.o_proj": "attn_out", "mlp.gate_up_proj": "ffn_gate ffn_up"}
        files = {"input_ids": dump["tokens"], "positions": np.arange(13)} | {
            f"model.layers.0.{module}.output": np.hstack([dump[f"layers.0.{role}"] for role in roles.split()])
            for module, roles in modules.items()
        }
        for index, (name, values) in enumerate(files.items()):
            path = tmp_path / f"step=0___rank={rank}___dump_index={index}___name={name}.pt"
            torch.save({"value": torch.from_numpy(values), "meta": {}}, path)
    report = layerdiff.check(tmp_path, tiny_model("qwen2"))
    assert (report.verdict, len(report.nodes)) == ("agrees", 6)


@pytest.mark.parametrize("reduces", [True, False])
def test_ranks_under_opaque_names(tiny_model, reduces):
    dumps = run_ranks(tiny_model("qwen2"), 4, CALLS, reduces=lambda self, role: reduces or role != "ffn_out")
    for dump in dumps:
        for layer in range(4):
            dump[f"layers.{layer}.q"] = np.hstack(
                [dump[f"layers.{layer}.q"], *(dump.pop(f"layers.{layer}.{r}") for r in "kv")]
            )
    hidden = [{f"t{n}" if n > 1 else name: values for n, (name, values) in enumerate(each.items())} for each in dumps]
    report = layerdiff.check(hidden, tiny_model("qwen2"))
    assert causes(report) == ([] if reduces else [["missing_or_extra_op.all_reduce"]])
    assert not reduces or (report.verdict, len(report.nodes)) == ("agrees", len(dumps[0]) - 2 + 8), report


def test_a_batch_on_several_ranks(tiny_model):
    runs = [run_ranks(tiny_model("llama"), 2, varied_calls(512, seed, (6,))) for seed in (1, 2)]
    dumps = [{name: np.stack([each[name] for each in rank]) for name in rank[0]} for rank in zip(*runs, strict=True)]
    report = layerdiff.check(dumps, tiny_model("llama"))
    assert (report.verdict, len(report.nodes)) == ("agrees", len(dumps[0]) - 2)


def test_ranks_that_a_larger_run_left_are_refused(tiny_model, tmp_path):
    folder = tiny_model("llama")
    for count in (4, 2):
        for rank, dump in enumerate(run_ranks(folder, count, CALLS[:1])):
            np.savez(tmp_path / f"rank{rank}.npz", **dump)
            with layerdiff.Recorder(tmp_path / "recorded", rank=rank, ranks=count) as recorder:
                recorder.record("logits", dump["logits"])
    with pytest.raises(InputError, match="2 of them hold all"):
        layerdiff.check(tmp_path, folder)
    with pytest.raises(InputError, match="a run on 2 ranks"):
        layerdiff.check(tmp_path / "recorded", folder)
    with pytest.raises(InputError, match="number of ranks"):
        layerdiff.Recorder(tmp_path / "recorded", rank=0)


def test_ranks_come_as_files_a_folder_or_names(tiny_model, tmp_path, cli):
    folder = tiny_model("llama")
    dumps = [
        {name: values for name, values in dump.items() if not name.startswith(("layers.1", "layers.2", "layers.3"))}
        for dump in run_ranks(folder, 4, CALLS[:1])
    ]
    (tmp_path / "files").mkdir()
    for rank, dump in enumerate(dumps):
        np.savez(tmp_path / "files" / f"dump_tp{rank}.npz", **dump)
        with layerdiff.Recorder(tmp_path / "recorded", rank=rank, ranks=4) as recorder:
            recorder.begin_call(dump["tokens"])
            for name in ("layers.0.q", "layers.0.k"):
                recorder.record(name, dump[name].reshape(13, -1, 32).swapaxes(0, 1))
    np.savez(
        tmp_path / "one.npz", **{f"rank{rank}.{key}": dump[key] for rank, dump in enumerate(dumps) for key in dump}
    )
    files = sorted((tmp_path / "files").iterdir())
    for traces in (files[::-1], [tmp_path / "files"], [tmp_path / "one.npz"], [tmp_path / "recorded"]):
        outcome = cli("check", *traces, "--model", folder)
        assert (outcome.status, "4 ranks" in outcome.out, "Left out" in outcome.out) == (0, True, False), outcome
    for traces, cause in ((files[:2], "all ranks"), (files[1:2], "one of 4"), (files[::2], "with a gap")):
        with pytest.raises(InputError, match=cause):
            layerdiff.check(traces, folder)
    with pytest.raises(InputError, match="other tokens"):
        layerdiff.check([dumps[0], dumps[1] | {"tokens": dumps[1]["tokens"][::-1]}], folder)
