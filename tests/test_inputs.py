"""Tokenizers, the default input, ids as people type them, and ids that are not what they should be."""

import io
import json
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece

from layerdiff import InputError, load_model
from layerdiff.inputs.comparison import compare_tokens
from layerdiff.inputs.default import default_run
from layerdiff.inputs.given import parse_tokens
from layerdiff.models.tokenizer import load_tokenizer

TEXTS = ["Hello,  world!\n\n It's 12345.67 €", " «Où est 東京?» 🙂\t", "x=[i**2 for i in r]  42  ", "I'LL   go\r\n"]


def as_gguf(model, /, **values):
    """The model as if it came from a GGUF file with this tokenizer."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return replace(model, files=replace(model.files, path=Path(__file__), metadata=metadata))


def bpe_values(folder):
    content = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = sorted(content["model"]["vocab"], key=content["model"]["vocab"].get)
    special = {token["content"] for token in content["added_tokens"]}
    types = [3 if token in special else 1 for token in tokens]
    return {"model": "gpt2", "tokens": tokens, "token_type": types, "merges": gguf.SpecialVocab(folder, True).merges}


@pytest.fixture(scope="module")
def smollm(smollm_folder):
    return load_model(smollm_folder)


@pytest.fixture(scope="module")
def with_bos(smollm):
    return as_gguf(smollm, **bpe_values(smollm.files.path), pre="smollm", add_bos_token=True, bos_token_id=0)


@pytest.mark.parametrize(("fixture", "name"), [("smollm_folder", "smollm"), ("gpt2_folder", "gpt-2")])
def test_bpe_from_gguf_equals_the_original(fixture, name, request):
    model = load_model(request.getfixturevalue(fixture))
    original = load_tokenizer(model.files)
    rebuilt = load_tokenizer(as_gguf(model, **bpe_values(model.files.path), pre=name).files)
    for text in (*TEXTS, "a<|endoftext|> b", Path(__file__).read_text(encoding="utf-8")):
        assert rebuilt.encode(text).ids == original.encode(text).ids
        assert rebuilt.decode(rebuilt.encode(text).ids, skip_special_tokens=False) == text


def test_sentencepiece_from_gguf_equals_the_library(smollm):
    corpus, saved = Path(json.decoder.__file__).read_text(encoding="utf-8"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus.splitlines()),
        model_writer=saved,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    ids = range(original.vocab_size())
    types = [
        2 if original.is_unknown(i) else 3 if original.is_control(i) else 6 if original.is_byte(i) else 1 for i in ids
    ]
    pieces = {"tokens": list(map(original.id_to_piece, ids)), "scores": list(map(original.get_score, ids))}
    rebuilt = load_tokenizer(as_gguf(smollm, model="llama", **pieces, token_type=types, bos_token_id=1).files)
    for text in (*TEXTS, corpus):
        assert rebuilt.encode(text).ids == original.encode(text, add_bos=True)
        assert rebuilt.decode(rebuilt.encode(text).ids) == text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "none"}, "no tokenizer"),
        ({"model": "t5", "tokens": ["a"]}, "'t5'"),
        ({"model": "gpt2", "tokens": ["a"], "pre": "chameleon"}, "'chameleon'"),
        ({"model": "gpt2", "tokens": ["a"], "pre": "qwen2"}, "merges"),
        ({"model": "llama", "tokens": ["a", "b"], "scores": [0.0, 0.0]}, "no scores"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused(values, message, smollm):
    with pytest.raises(InputError, match=message):
        load_tokenizer(as_gguf(smollm, **values).files)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 48, 64, 1000])
def test_default_input_has_the_length_and_an_odd_prefill(length, smollm, tiny_model):
    for model in (smollm, load_model(tiny_model("qwen2"))):
        run = default_run(model, length)
        model.check_input(run)
        assert (len(run), run.call_lengths[0] % 2) == (length, 1)
        assert run.as_calls() == default_run(model, length).as_calls()


def test_default_input_is_varied_text(smollm):
    run = default_run(smollm)
    assert run.call_lengths.tolist() == [37, 19, *[1] * 8]
    assert len(set(run.tokens)) > 48
    assert load_tokenizer(smollm.files).decode(run.tokens).startswith("Captain")


@pytest.mark.parametrize(
    "typed", ["1,2;3", " 1, 2 ; 3; ", "1 2;\n3", "[[1, 2], [3]]", "tensor([1, 2]);3", [[1, 2], np.array([3])]]
)
def test_ids_as_people_type_them(typed):
    assert parse_tokens(typed).as_calls() == [[1, 2], [3]]


@pytest.mark.parametrize("typed", ["", ";", "1,two", "1.5", "9" * 30, [1.5], [], 7, [1, [2]]])
def test_what_is_not_ids_is_refused(typed):
    with pytest.raises(InputError, match="--tokens"):
        parse_tokens(typed)


def causes(model, actual, expected):
    findings = compare_tokens(model, actual, expected, ("ids", "prompt"))
    return [(cause.id.removeprefix("tokens."), cause.status) for finding in findings for cause in finding.causes]


def test_bos(smollm, with_bos):
    """As in vllm-project/vllm/issues/28539 and sgl-project/sglang/pull/888."""
    ids = load_tokenizer(with_bos.files).encode("It rains today").ids
    assert ids[0] == 0
    assert causes(with_bos, [*ids, 7, 8], ids) == causes(with_bos, ids[:2], ids) == []
    assert causes(with_bos, ids[1:], ids) == [("bos_missing", "reproduced")]
    assert causes(with_bos, [0, *ids, 9], ids) == [("bos_doubled", "reproduced")]
    assert causes(smollm, [1, *ids[1:]], ids[1:]) == [("bos_unwanted", "reproduced")]


def test_other_boundaries_and_split_special_tokens(smollm, with_bos):
    """As in ggml-org/llama.cpp/issues/6914."""
    tokenizer, text = load_tokenizer(smollm.files), "<|im_start|>user\nHello there<|im_end|>"
    expected, words = tokenizer.encode(text).ids, tokenizer.encode("Hello there").ids
    letters = [token for letter in "Hello there" for token in tokenizer.encode(letter).ids]
    assert causes(smollm, letters, words) == [("boundaries", "reproduced")]
    assert causes(smollm, tokenizer.encode(" Hello there").ids, words) == [("spaces", "reproduced")]
    tokenizer.encode_special_tokens = True
    split = tokenizer.encode(text).ids
    assert causes(smollm, split, expected) == [("special_split", "reproduced")]
    assert causes(with_bos, split, [0, *expected]) == [("bos_missing", "reproduced"), ("special_split", "reproduced")]


def test_another_text_is_an_error_not_a_fault(smollm):
    encode = load_tokenizer(smollm.files).encode
    with pytest.raises(InputError, match=r"position 1 .* rains.* snow"):
        causes(smollm, encode("It rains").ids, encode("It snows").ids)
