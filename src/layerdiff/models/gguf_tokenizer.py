"""Rebuilds a tokenizer from the metadata of a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from layerdiff.errors import InputError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SIGNS, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PHI3_KEEPS_BLANKS = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class _Splitting:
    """How byte-level BPE cuts text into words, which a GGUF file gives only by name."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges say."""
    composed: bool = False
    """Text is first brought to Unicode's form NFC."""
    wants_bos: bool = False


def _words(digits: str) -> str:
    return "|".join((_CONTRACTION, _LEAD + r"\p{L}+", digits, _SIGNS + r"[\r\n]*", _BLANKS))


def _cased_words(digits: str, ending: str = "") -> str:
    """A word also ends where small letters give way to capitals."""
    capital, small = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = (f"{_LEAD}{capital}*{small}+{ending}", f"{_LEAD}{capital}+{small}*{ending}")
    return "|".join((*words, digits, _SIGNS + r"[\r\n/]*", _BLANKS))


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2"), _Splitting((_GPT2,))),
    **dict.fromkeys(("mpt", "olmo"), _Splitting((_GPT2,), composed=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    "command-r": _Splitting((r"\p{N}", _GPT2), composed=True),
    "dbrx": _Splitting((_words(r"\p{N}{1,3}"),)),
    "gpt-4o": _Splitting((_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_cased_words(r"\p{N}"),), whole_words=True, wants_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_words(r"\p{N}"),), composed=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Splitting((_words(r"\p{N}{1,3}"),), whole_words=True, wants_bos=True)
    ),
}


def gguf_tokenizer(metadata: Mapping[str, Any], origin: str) -> tuple[Tokenizer, int | None, int | None]:
    """The tokenizer, and the ids that the model wants before and after a text."""
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}

    def refusal(cause: str) -> InputError:
        return InputError(f"{origin} {cause}. Give ids with --tokens.")

    kind, name = values.get("model", "none"), values.get("pre")
    if kind in ("none", "no_vocab") or not values.get("tokens"):
        raise refusal("holds no tokenizer")
    if kind not in ("gpt2", "llama"):
        raise refusal(f"has a tokenizer of type {kind!r}, which layerdiff cannot rebuild")
    if kind == "gpt2" and str(name) not in _SPLITTINGS:
        raise refusal(f"names the pre-tokeniser {name!r}, and layerdiff knows only {', '.join(_SPLITTINGS)}")
    if kind == "llama" and (values.get("precompiled_charsmap") or values.get("remove_extra_whitespaces")):
        raise refusal("normalises text in a way that layerdiff cannot rebuild")
    try:
        texts = values["tokens"]
        types = values.get("token_type") or [_NORMAL] * len(texts)
        tokenizer = _byte_level(values, _SPLITTINGS[str(name)]) if kind == "gpt2" else _sentencepiece(values, types)
        # Phi-3's markers swallow the blanks after them, for which a GGUF file has no field.
        strips = kind == "llama" and metadata.get("general.architecture") == "phi3"
        tokenizer.add_tokens(
            [
                AddedToken(
                    text,
                    special=each != _USER_DEFINED,
                    normalized=False,
                    rstrip=strips and text not in _PHI3_KEEPS_BLANKS,
                )
                for text, each in zip(texts, types, strict=True)
                if each in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        wants_bos = values.get("add_bos_token", kind == "llama" or _SPLITTINGS[str(name)].wants_bos)
        first = range(len(texts))[values["bos_token_id"]] if wants_bos else None
        last = range(len(texts))[values["eos_token_id"]] if values.get("add_eos_token") else None
    except Exception as error:  # the library raises nothing narrower
        raise refusal(f"has an incomplete or damaged tokenizer ({error!r})") from None
    return tokenizer, first, last


def _byte_level(values: Mapping[str, Any], splitting: _Splitting) -> Tokenizer:
    vocabulary = {text: index for index, text in enumerate(values["tokens"])}
    merges = [tuple(merge.split(" ", 1)) for merge in values["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if splitting.composed:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(values: Mapping[str, Any], types: list[int]) -> Tokenizer:
    """SentencePiece joins the neighbours whose union scores best, which is BPE with merges ranked by that score."""
    texts, scores = values["tokens"], values["scores"]
    if len({score for score, each in zip(scores, types, strict=True) if each == _NORMAL}) < 2:
        raise ValueError("its pieces have no scores")
    vocabulary = {text: index for index, text in enumerate(texts)}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(vocabulary, key=lambda text: -scores[vocabulary[text]])
        if types[vocabulary[text]] == _NORMAL
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    unknown = texts[values.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = bool(values.get("add_space_prefix", True))
    prefix = [normalizers.Prepend(_SPACE)] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefixed), 0)]
    )
    return tokenizer
