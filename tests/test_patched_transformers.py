"""Each fault planted in transformers changes the logits, and leaves nothing behind."""

import functools

import pytest

from engines import tiny_models
from engines.patched_transformers import PATCHES
from engines.plain_engine import varied_calls

CALLS = varied_calls(512, lengths=(24, 5, 1, 1))
CASES = [(name, model_type) for name, patch in PATCHES.items() for model_type in patch.model_types]


def logits_of(model):
    import torch
    import transformers

    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        pieces = [model(torch.tensor([ids]), cache=cache, use_cache=True).logits[0] for ids in CALLS]
    assert cache.get_seq_length() == sum(map(len, CALLS))
    return torch.cat(pieces).float()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """From a model type and a number format to a tiny model and its healthy logits."""
    import transformers

    @functools.cache
    def load(model_type, dtype):
        folder = tiny_models.build(model_type, tmp_path_factory.mktemp(model_type))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=dtype)
        return model, logits_of(model)

    return load


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "model_type"), CASES)
def test_patch_changes_the_logits_until_it_ends(load, name, model_type, dtype):
    model, healthy = load(model_type, dtype)
    with PATCHES[name].applied(model):
        faulty = logits_of(model)
    assert faulty.isfinite().all()
    assert (faulty - healthy).norm() > 0.01 * healthy.norm()
    assert logits_of(model).equal(healthy)


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_patch_is_undone_after_an_error(load, patch):
    model, healthy = load(patch.model_types[0], "float32")
    with pytest.raises(InterruptedError), patch.applied(model):
        raise InterruptedError
    assert logits_of(model).equal(healthy)


def test_patch_refuses_another_architecture(load):
    model, _ = load("gpt2", "float32")
    with pytest.raises(ValueError, match="does not apply to gpt2"), PATCHES["kv_heads_tiled"].applied(model):
        pass
