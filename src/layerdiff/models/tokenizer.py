"""A model's tokenizer. `encode(text)` adds BOS where the model wants it."""

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from layerdiff.errors import InputError
from layerdiff.models.files import ModelFiles, read_json
from layerdiff.models.gguf_tokenizer import gguf_tokenizer
from layerdiff.untrusted import parsing, read_whole

# The library finds most defects of a file only when it is used.
_TRIAL = "Zürich's 42 brass keys weigh 3.14 kg, or so she wrote from 東京 in a letter of several pages.\n\t🙂"


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    """Raises InputError where the model has no tokenizer, or one that cannot be rebuilt faithfully."""
    if files.is_gguf:
        tokenizer, first, last = gguf_tokenizer(files.metadata, str(files.path))
        return _framed(tokenizer, first, last)
    path, settings_path = files.path / "tokenizer.json", files.path / "tokenizer_config.json"
    if not path.is_file():
        raise InputError(f"{files.path} has no tokenizer.json. Add it, or give ids with --tokens.")
    with parsing(path, "a tokenizer that works", "Download it again, or give ids with --tokens."):
        tokenizer = Tokenizer.from_buffer(read_whole(path))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.decode(tokenizer.encode(_TRIAL).ids)
    settings = read_json(settings_path) if settings_path.is_file() else {}
    # Some models ask for BOS in the settings alone.
    name = settings.get("bos_token")
    name = name.get("content") if isinstance(name, dict) else name
    if settings.get("add_bos_token") and isinstance(name, str) and not tokenizer.encode("").ids:
        return _framed(tokenizer, tokenizer.token_to_id(name), None)
    return tokenizer


def find_tokenizer(files: ModelFiles) -> Tokenizer | None:
    """For work that is better with a tokenizer and possible without."""
    try:
        return load_tokenizer(files)
    except InputError:
        return None


def _framed(tokenizer: Tokenizer, first: int | None, last: int | None) -> Tokenizer:
    """Put these ids around every text."""
    ends = {name: token for name, token in (("first", first), ("last", last)) if token is not None}
    tokenizer.post_processor = TemplateProcessing(
        single=[name for name in ("first", "$A", "last") if name in ends or name == "$A"],
        special_tokens=[
            {"id": name, "ids": [token], "tokens": [tokenizer.id_to_token(token)]} for name, token in ends.items()
        ],
    )
    return tokenizer
