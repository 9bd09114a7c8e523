"""The test engine is itself tested: healthy it equals transformers, and each planted fault is where it says."""

import functools

import gguf
import numpy as np
import pytest

from engines import gguf_files, tiny_models
from engines.blocks import BLOCK_BYTES, Blocks, Dequantiser
from engines.densities import role_of
from engines.plain_engine import CONVENTIONS, DENSITIES, HEALTHY, Engine, Rounding, thin, varied_calls
from engines.planted import FAULTS, ORCH_FAULTS, ORCH_FAULTS_WITH_DOWN_WEIGHT

CALLS = varied_calls(512, lengths=(37, 24, 1, 1, 1))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: tiny_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def gguf_of(folder_of):
    @functools.cache
    def convert(name, type_name):
        return gguf_files.convert(folder_of(name), folder_of(name) / f"{type_name}.gguf", type_name)

    return convert


@functools.cache
def healthy_dump(folder, gguf_path=None):
    return Engine(folder, gguf=gguf_path).run(CALLS)


def distance(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


class Follower(Engine):
    """A healthy engine that takes over another's value after each node, and lists the nodes that differed."""

    def blame(self, dump):
        self.leader, self.blamed = dump, set()
        self.run(CALLS)
        return self.blamed

    def record(self, role, values):
        if self.node_name(role) not in self.leader:
            return
        theirs = self.leader[self.node_name(role)][..., self.seen : self.seen + self.count, : values.shape[-1]]
        ours = values[..., : theirs.shape[-1]]
        # Once the leader has overflowed, nothing that follows can be judged.
        if np.isfinite(ours).all() and not np.abs(theirs - ours).max() <= 2e-6 * np.abs(ours).max():
            self.blamed.add(self.node_name(role))
        ours[...] = theirs

    def keep(self, role, values):
        return super().keep(role, values.copy())


@pytest.mark.parametrize("name", [*tiny_models.NAMES, tiny_models.OVERFLOWING])
def test_healthy_engine_equals_transformers(folder_of, name):
    import torch
    import transformers

    dump = healthy_dump(folder_of(name))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name), attn_implementation="eager")
    with torch.no_grad():
        result = model(torch.tensor(dump["tokens"])[None], output_hidden_states=True, output_attentions=True)
    expected = dict(
        zip(["embed", "layers.0.out", "layers.1.out", "layers.2.out", "final_norm"], result.hidden_states, strict=True)
    )
    expected |= {"layers.0.probs": result.attentions[0], "logits": result.logits}
    for node, values in expected.items():
        assert dump[node].dtype == np.float32
        assert distance(dump[node], values[0].numpy()) < (1e-3 if name == tiny_models.OVERFLOWING else 1e-5), node


@pytest.mark.parametrize("style", HEALTHY)
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_rounding_styles_only_round(folder_of, name, style):
    limit = 0.06 if "bfloat16" in style else 0.008 if "float16" in style or "tf32" in style else 1e-5
    logits = Engine(folder_of(name), HEALTHY[style]).run(CALLS)["logits"]
    assert distance(logits, healthy_dump(folder_of(name))["logits"]) < limit


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_conventions_change_the_dump_but_not_the_output(folder_of, name, convention):
    dump, plain = Engine(folder_of(name), conventions=CONVENTIONS[convention]).run(CALLS), healthy_dump(folder_of(name))
    assert any(not np.array_equal(dump[node], plain[node]) for node in plain)
    assert distance(dump["logits"][:, :512], plain["logits"]) < 1e-5


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_split_gguf_holds_the_same_model(folder_of, tmp_path, name):
    path = gguf_files.convert(folder_of(name), tmp_path / "model.gguf", split=3)
    assert path.name == "model-00001-of-00003.gguf"
    assert distance(healthy_dump(folder_of(name), path)["logits"], healthy_dump(folder_of(name))["logits"]) < 1e-5


@pytest.mark.parametrize("type_name", BLOCK_BYTES)
def test_dequantiser_equals_the_gguf_package(type_name):
    stored_type = gguf.GGMLQuantizationType[type_name]
    data = gguf.quantize(np.random.default_rng(0).standard_normal((5, 96), np.float32), stored_type)
    values = Dequantiser().dequantise(Blocks(type_name, data.reshape(5, 3, -1)))
    np.testing.assert_array_equal(values, gguf.dequantize(data, stored_type))


def test_quantised_activations_add_a_little_noise(folder_of, gguf_of):
    folder, path = folder_of("llama"), gguf_of("llama", "Q8_0")
    dump = Engine(folder, Rounding(quantised_activations=True), gguf=path).run(CALLS)
    assert 1e-3 < distance(dump["layers.0.q"], healthy_dump(folder, path)["layers.0.q"]) < 1e-2


def test_densities(folder_of):
    dump = healthy_dump(folder_of("qwen3"))
    thinned = {density: thin(dump, density) for density in DENSITIES}
    assert thinned["full"].keys() == dump.keys()
    assert list(thinned["logits"]) == ["tokens", "steps", "logits"]
    assert len(thinned["layers"]) == 2 + 4 + 3
    np.testing.assert_array_equal(thinned["last_logits"]["logits"], dump["logits"][[36, 60, 61, 62, 63]])
    assert thinned["last_token"]["layers.1.q_rope"].shape == (5, 256)
    assert thinned["cut"]["layers.1.q_rope"].shape == (64, 16)


def setups_for(fault, folder_of, gguf_of):
    """Each (folder, GGUF file) among the tiny models to which the fault applies."""
    if fault.kind == "dequantization":
        setups = [(folder_of("llama"), gguf_of("llama", type_name)) for type_name in BLOCK_BYTES]
    else:
        setups = [(folder_of(name), None) for name in tiny_models.NAMES]
    setups = [(folder, path) for folder, path in setups if fault.applies(folder, gguf=path)]
    if not setups and fault.applies(folder_of(tiny_models.OVERFLOWING)):
        return [(folder_of(tiny_models.OVERFLOWING), None)]
    return setups


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_fault_makes_error_at_its_roles_and_nowhere_else(folder_of, gguf_of, fault):
    setups = setups_for(fault, folder_of, gguf_of)
    assert setups
    for folder, path in setups[:1] + setups[1:][-1:]:  # the first and the last differ most
        dump, healthy = Engine(folder, faults=[fault], gguf=path).run(CALLS), healthy_dump(folder, path)
        nodes = fault.nodes(dump)
        blamed = Follower(folder, gguf=path).blame(dump)
        assert blamed <= set(nodes), folder.name
        assert {role_of(node) for node in blamed} == {role_of(node) for node in nodes}, folder.name
        assert not distance(dump["logits"], healthy["logits"]) < 1e-5, folder.name


def test_five_faults_combine_in_any_order(folder_of):
    folder = folder_of("qwen2")
    assert len(ORCH_FAULTS) == 5
    dump = Engine(folder, faults=ORCH_FAULTS).run(CALLS)
    np.testing.assert_array_equal(dump["logits"], Engine(folder, faults=ORCH_FAULTS[::-1]).run(CALLS)["logits"])
    assert dump["layers.0.ffn_up"].shape == (64, 128)
    assert not dump["layers.0.ffn_out"].any()
    assert Engine(folder, faults=ORCH_FAULTS_WITH_DOWN_WEIGHT).run(CALLS)["layers.0.ffn_out"].all()
    assert Follower(folder).blame(dump) == {node for fault in ORCH_FAULTS for node in fault.nodes(dump)}
