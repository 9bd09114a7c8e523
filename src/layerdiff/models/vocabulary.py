"""What a folder or a GGUF file says about its tokens, in one form."""

from dataclasses import dataclass
from typing import Any

from layerdiff.errors import InputError
from layerdiff.models.files import ModelFiles, read_json

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5


@dataclass(frozen=True)
class Vocabulary:
    texts: dict[int, str]
    """Without the entries that only pad it."""
    merges: list[str] | None
    """None where pieces are ranked by scores."""
    added: set[int]
    """The tokens that are matched whole, before the text is split."""
    special: set[int]
    """Those of them that are markers and not text."""
    markers: dict[str, list[int]]
    """For `bos` and `eos`, every id that the model's files give, the one in use first."""
    templates: dict[str, str]
    """Chat templates by name."""


def read_vocabulary(files: ModelFiles) -> Vocabulary | None:
    """None where the model has no tokenizer."""
    try:
        return _from_gguf(files.metadata) if files.is_gguf else _from_folder(files)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The tokenizer of {files.path} is damaged ({error!r}). Convert or download it again."
        ) from None


def _from_gguf(metadata: dict[str, Any]) -> Vocabulary | None:
    texts = metadata.get("tokenizer.ggml.tokens")
    if not texts:
        return None
    types = dict(enumerate(metadata.get("tokenizer.ggml.token_type", ())))
    special = {token for token, kind in types.items() if kind in (_UNKNOWN, _CONTROL)}

    def ids(*names: str) -> list[int]:
        keys = (f"tokenizer.ggml.{name}_token_id" for name in names)
        return [metadata[key] for key in keys if key in metadata]

    prefix = "tokenizer.chat_template"
    return Vocabulary(
        {token: text for token, text in enumerate(texts) if types.get(token) != _UNUSED},
        metadata.get("tokenizer.ggml.merges") if metadata.get("tokenizer.ggml.model") == "gpt2" else None,
        special | {token for token, kind in types.items() if kind == _USER_DEFINED},
        special,
        {"bos": ids("bos"), "eos": ids("eos", "eot", "eom")},
        {key[len(prefix) + 1 :] or "default": text for key, text in metadata.items() if _is_template(key, prefix)},
    )


def _is_template(key: str, prefix: str) -> bool:
    return key == prefix or key.startswith(f"{prefix}.")


def _from_folder(files: ModelFiles) -> Vocabulary | None:
    def optional(name: str) -> dict[str, Any]:
        return read_json(files.path / name) if (files.path / name).is_file() else {}

    content, settings = optional("tokenizer.json"), optional("tokenizer_config.json")
    if not content:
        return None
    pieces, merges = content["model"]["vocab"], content["model"].get("merges")
    if isinstance(pieces, list):  # pieces with their scores
        pieces = {text: token for token, (text, _) in enumerate(pieces)}
    added = {entry["id"]: entry for entry in content.get("added_tokens", ())}
    ids = pieces | {entry["content"]: token for token, entry in added.items()}

    def marker(name: str) -> list[int]:
        text = settings.get(f"{name}_token")
        found = [ids.get(text["content"] if isinstance(text, dict) else text)]
        for source in (files.config.values, optional("generation_config.json")):
            value = source.get(f"{name}_token_id")
            found += value if isinstance(value, list) else [value]
        return [token for token in found if isinstance(token, int) and token >= 0]

    template = settings.get("chat_template") or optional("chat_template.json").get("chat_template") or []
    if (files.path / "chat_template.jinja").is_file():
        template = (files.path / "chat_template.jinja").read_text(encoding="utf-8")
    return Vocabulary(
        {token: text for text, token in ids.items()},
        merges and [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        set(added),
        {token for token, entry in added.items() if entry.get("special")},
        {name: marker(name) for name in ("bos", "eos")},
        {"default": template} if isinstance(template, str) else {each["name"]: each["template"] for each in template},
    )
