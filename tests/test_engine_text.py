"""From logits to text: the sampler, the bytes of tokens, and stop strings."""

import shutil

import numpy as np
import pytest
from scipy.stats import chisquare
from tokenizers import Tokenizer, decoders, models

import layerdiff
from engines import gguf_files, tiny_tokenizer
from layerdiff.engine.sampler import Choice, InferenceFailed, Sampler
from layerdiff.engine.text_stream import TextStream
from layerdiff.engine.token_faults import TOKEN_FAULTS
from layerdiff.inputs.comparison import compare_tokens
from layerdiff.models.gguf_tokenizer import gguf_tokenizer
from layerdiff.models.token_bytes import token_bytes
from layerdiff.numerics.sampling import Filters

LOGITS = np.random.default_rng(0).normal(0, 2.5, 700).astype(np.float32)
SEEN = np.argsort(-LOGITS)[[0, 2, 3, 400]].tolist()
HARD = "<|start|>user\n  «Où» 東京 🙂👩‍👩‍👧\t12345.67\r\n<|end|><|end|> <|end"


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return tiny_tokenizer.with_tokenizer(tiny_model("llama"), tmp_path_factory.mktemp("with_tokenizer"))


def probabilities_of_transformers(filters):
    import torch
    import transformers

    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(filters.repetition_penalty),
        transformers.TemperatureLogitsWarper(filters.temperature),
        transformers.TopKLogitsWarper(filters.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(filters.top_p),
        transformers.MinPLogitsWarper(filters.min_p),
    ]
    logits = transformers.LogitsProcessorList(processors)(torch.tensor([SEEN]), torch.tensor(LOGITS)[None])
    return logits[0].double().softmax(-1).numpy()


@pytest.mark.parametrize(
    "filters",
    [Filters(), Filters(top_k=5), Filters(top_p=0.7), Filters(min_p=0.1), Filters(1.4, 1.6, 40, 0.9, 0.15)],
    ids=str,
)
def test_frequencies_follow_the_filters_of_transformers(filters):
    expected, draws = probabilities_of_transformers(filters), 3000
    np.testing.assert_allclose(filters.probabilities(LOGITS, SEEN), expected, atol=1e-6)
    sampler, counts = Sampler(filters, 1, ()), np.zeros(len(LOGITS))
    for _ in range(draws):
        sampler.seen = set(SEEN)
        counts[sampler.choose(LOGITS).id] += 1
    assert not counts[expected == 0].any()
    bins = np.minimum(np.argsort(np.argsort(-expected)), (expected * draws >= 10).sum() - 1)
    assert chisquare(np.bincount(bins, counts), np.bincount(bins, expected * draws)).pvalue > 0.001


@pytest.mark.parametrize("filters", [Filters(top_p=0), Filters(min_p=1), Filters(temperature=1e-40), Filters(top_k=1)])
def test_the_narrowest_filters_leave_the_likeliest_token(filters):
    assert Sampler(filters, 0, ()).choose(LOGITS).id == LOGITS.argmax()


def test_logits_that_are_not_numbers_choose_nothing():
    with pytest.raises(InferenceFailed):
        Sampler(Filters(temperature=0), 0, ()).choose(np.append(LOGITS, np.float32("nan")))


def test_the_seed_decides_the_text(folder):
    engine = layerdiff.load_engine(folder)
    texts = [layerdiff.generate(engine, "a", temperature=1, max_tokens=12, seed=seed).text for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_a_generation_that_lost_the_cache_does_not_go_on(folder):
    engine = layerdiff.load_engine(folder)
    first = iter(engine.stream("a", ignore_eos=True))
    next(first)
    layerdiff.generate(engine, "b", max_tokens=1)
    with pytest.raises(layerdiff.InputError, match="Another generation"):
        list(first)


def streamed(pieces, *stop_strings):
    """The texts that are released after each piece, and at the end."""
    stream, released = TextStream(stop_strings), []
    for piece in pieces:
        released.append([token.text for token in stream.add(Choice(0), piece)])
        if stream.matched:
            break
    return [*released, [token.text for token in stream.finish()]]


def test_a_lone_gguf_file_gives_the_ids_the_text_and_the_chat_of_its_folder(folder, tmp_path):
    import transformers

    original, chat = transformers.AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": HARD}]
    for model in (folder, gguf_files.convert(folder, tmp_path / "lone.gguf")):
        engine = layerdiff.load_engine(model)
        ids = engine.encode(HARD)
        assert ids == original(HARD).input_ids
        assert engine.encode(chat) == original.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert "".join(text for texts in streamed(map(engine.spell, ids)) for text in texts) == HARD
        assert engine.end_ids == {original.eos_token_id}


@pytest.mark.parametrize("fault", TOKEN_FAULTS)
def test_a_planted_fault_of_tokenisation_is_the_one_that_check_names(fault, folder, tmp_path):
    if fault in ("tokens.bos_missing", "tokens.bos_doubled"):
        with pytest.raises(layerdiff.InputError, match="does not want BOS"):
            layerdiff.load_engine(folder, fault=fault)
        folder = shutil.copytree(folder, tmp_path / "model")
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<|start|>", "add_bos_token": true}')
    right, wrong = (layerdiff.load_engine(folder, fault=each).encode("the model<|end|>") for each in (None, fault))
    (finding,) = compare_tokens(layerdiff.load_model(folder), wrong, right, ("", ""))
    assert [cause.id for cause in finding.causes] == [fault]


@pytest.mark.parametrize(
    ("name", "words"), [("tekken", ["a", "B", "'s", "1", "2", "3", "4"]), ("gpt-4o", ["a", "B's", "123", "4"])]
)
def test_newer_pre_tokenisers_cut_words_at_capitals(name, words):
    values = {"model": "gpt2", "pre": name, "tokens": ["a"], "merges": [], "add_bos_token": False}
    tokenizer, *_ = gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in values.items()}, "")
    found = [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str("aB's1234")]
    assert found == words


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "<0xE6>": 1, "▁": 2}, []))
    parts = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(parts)
    assert list(map(token_bytes(tokenizer), range(4))) == [b" a", b"\xe6", b" ", b""]


def test_text_waits_for_whole_characters_and_for_doubts_about_stop_strings():
    assert streamed([b"a\xe6", b"\x9d", b"\xb1b", b"\xe6"]) == [[], ["a"], ["", "東b"], [], ["\ufffd"]]
    assert streamed([b"x", b"yE", b"N", b"d", b"E"], "END") == [["x"], [], [], ["yE", "N", "d"], [], ["E"]]
    assert streamed([b"yE", b"N", b"D!", b"z"], "END", "D!z") == [[], [], ["y", "", ""], []]
