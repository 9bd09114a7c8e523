"""Compares two tokenizers: their tables, the ids around a text, and the ids of hard strings."""

from collections.abc import Iterator

from tokenizers import Tokenizer

from layerdiff.analysis.audit.findings import file_finding, first_difference, read_off
from layerdiff.analysis.audit.templates import compare_templates
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.finding import Cause, Finding
from layerdiff.models.files import ModelFiles
from layerdiff.models.model import Model
from layerdiff.models.tokenizer import find_tokenizer
from layerdiff.models.vocabulary import Vocabulary, read_vocabulary
from layerdiff.report.text import counted

# None starts with a space, where SentencePiece and its Hugging Face copy differ before any conversion. All are in
# Unicode's composed form, because GGUF cannot say whether a tokenizer composes.
HARD_STRINGS = {
    "digits": "In 2024, 1234567 items cost $3.14159, or 1e-5 of 007 and ½.",
    "spaces": "a  b   c    \td \n\n  e\r\n\n        f\u00a0g  ",
    "contractions": "I'm sure they'LL say it's O'Neil's, DON'T you? CamelCaseWords.",
    "code": 'def f(x_1):\n    return {"a": x_1[0] <= -1}  # ==>...\n\n\n(path/to/file.py)\n',
    "accents": "naïve café, Ångström, İstanbul, Việt Nam",
    "CJK": "你好，世界。こんにちは 안녕하세요 １２３",
    "other scripts": "Привет, мир! مرحبا नमस्ते สวัสดี",
    "emoji": "🙂 👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f🦙",
}
_AGAIN = "convert the model again from the original's tokenizer files"


def compare_tokenizers(converted: Model, original: Model) -> SideResult:
    result = SideResult()
    found, needed = read_vocabulary(converted.files), read_vocabulary(original.files)
    if found is None or needed is None:
        result.gaps.append(f"The tokenizer: {converted.name if needed else original.name} has none.")
        return result
    tables = list(_compare_tables(found, needed))
    result.findings += [*tables, *_compare_markers(found, needed)]
    compare_templates(found, needed, result)
    metadata = converted.files.metadata
    if metadata.get("tokenizer.ggml.model") == "gpt2" and metadata.get("tokenizer.ggml.pre", "default") == "default":
        does, fix = "names no pre-tokeniser", "convert it with a current converter, which sets tokenizer.ggml.pre"
        cause = Cause("tokens", "tokens.boundaries", "partial", {}, does, "the original's way to split text", fix)
        result.findings.append(file_finding(f"The file {does}, so llama.cpp splits text by a generic rule", cause))
    theirs, ours = find_tokenizer(converted.files), find_tokenizer(original.files)
    frames = _frame(theirs, converted.files), _frame(ours, original.files)
    result.findings += _compare_frames(*frames, converted.files.is_gguf)
    if not theirs or not ours:
        what = "text" if all("bos" in frame for frame in frames) else "text, BOS included"
        name = original.name if theirs else converted.name
        result.gaps.append(f"The ids of {what}: layerdiff cannot run the tokenizer of {name}.")
        return result
    if not tables:  # other tables give other ids, and that is one fault
        result.findings += _compare_ids(theirs, ours, needed, None in (found.merges, needed.merges))
    return result


def _finding(fault: str, does: str, needs: str, fix: str, **params: object) -> Finding:
    return file_finding(f"The tokenizer {does}", read_off(f"tokens.{fault}", does, needs, fix, **params))


def _compare_tables(found: Vocabulary, needed: Vocabulary) -> Iterator[Finding]:
    def text(vocabulary: Vocabulary, token: int) -> str | None:
        # Converters spell the spaces of added tokens out.
        value = vocabulary.texts.get(token)
        return value.replace("▁", " ") if value and token in needed.added else value

    # Added tokens beyond the original's table come from its settings, which transformers reads too.
    tokens = (needed.texts.keys() | (found.texts.keys() - found.added)) if found.texts != needed.texts else set()
    wrong = sorted(token for token in tokens if text(found, token) != text(needed, token))
    if wrong:
        example = f"id {wrong[0]} is {found.texts.get(wrong[0])!r}, not {needed.texts.get(wrong[0])!r}"
        does = f"has another text for {counted(len(wrong), 'token')}: {example}"
        yield _finding("vocabulary", does, "the original's vocabulary", _AGAIN, ids=wrong[:16])
    if found.merges is not None and needed.merges is not None and found.merges != needed.merges:
        rank = first_difference(found.merges, needed.merges)
        theirs, ours = (merges[rank] if rank < len(merges) else None for merges in (found.merges, needed.merges))
        does = f"has other merges: number {rank:,} of {len(needed.merges):,} is {theirs!r}, not {ours!r}"
        yield _finding("merges", does, "the original's merges, in their order", _AGAIN, rank=rank)
    plain = sorted(((needed.added - found.added) | (needed.special - found.special)) - set(wrong))
    if plain:
        does = f"takes {counted(len(plain), 'special token')} for text, such as {needed.texts[plain[0]]!r}"
        yield _finding("special_split", does, "them marked as special", _AGAIN, ids=plain[:16])


def _compare_markers(found: Vocabulary, needed: Vocabulary) -> Iterator[Finding]:
    for name, allowed in needed.markers.items():
        token = next(iter(found.markers[name]), None)
        if allowed and token not in allowed:
            theirs = "missing" if token is None else f"{token} ({found.texts.get(token)!r})"
            needs = f"{allowed[0]} ({needed.texts.get(allowed[0])!r})"
            does = f"has another {name.upper()} id: {theirs}, where the original has {needs}"
            yield _finding(f"{name}_id", does, needs, f"set {name}_token_id to {allowed[0]}", id=token)


def _frame(tokenizer: Tokenizer | None, files: ModelFiles) -> dict[str, bool]:
    """Whether every text gets `bos` and `eos`. Without a tokenizer to run, as far as a GGUF file states it."""
    if tokenizer is None:
        keys = {name: f"tokenizer.ggml.add_{name}_token" for name in ("bos", "eos")}
        return {name: bool(files.metadata[key]) for name, key in keys.items() if key in files.metadata}
    added = tokenizer.encode("a").special_tokens_mask or [0]
    return {"bos": bool(added[0]), "eos": bool(added[-1])}


def _compare_frames(found: dict[str, bool], needed: dict[str, bool], is_gguf: bool) -> Iterator[Finding]:
    for name, place in (("bos", "before"), ("eos", "after")):
        if name in found and name in needed and found[name] != needed[name]:
            verb, needs, fault = ("puts", "none", "unwanted") if found[name] else ("puts no", "one", "missing")
            does = f"{verb} {name.upper()} {place} a text, where the original puts {needs}"
            key = f"{'tokenizer.ggml.' if is_gguf else ''}add_{name}_token"
            yield _finding(f"{name}_{fault}", does, needs, f"set {key} to {str(needed[name]).lower()}")


def _compare_ids(theirs: Tokenizer, ours: Tokenizer, needed: Vocabulary, sentencepiece: bool) -> Iterator[Finding]:
    # SentencePiece and its copy also differ about the space after a special token.
    filler = "" if sentencepiece else "x"
    strings = HARD_STRINGS | {
        "special tokens": filler.join(needed.texts[token] for token in sorted(needed.special)[:64])
    }
    differing = {}
    for label, text in strings.items():
        found, wanted = (each.encode(text, add_special_tokens=False).ids for each in (theirs, ours))
        if found != wanted:
            start = first_difference(found, wanted)
            differing[label] = [
                [ours.id_to_token(token) for token in ids[start : start + 4]] for ids in (found, wanted)
            ]
    if differing:
        pieces, needed_pieces = next(iter(differing.values()))
        does = f"splits {', '.join(differing)} unlike the original: {pieces} for {needed_pieces}"
        fix = "give it the original's pre-tokeniser and normaliser (tokenizer.ggml.pre in a GGUF file)"
        yield _finding("boundaries", does, "the original's way to split text", fix, strings=list(differing))
