"""A tiny random model that writes as a real one does: readable tokens, with a few likely ones at each step."""

import json

from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from engines.tiny_tokenizer import with_tokenizer


def talking(model_folder, folder, wants_bos=False):
    """A copy of a tiny model with an untied head."""
    folder = with_tokenizer(model_folder, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tensors = load_file(folder / "model.safetensors")
    for token, row in enumerate(tensors["lm_head.weight"]):
        text = tokenizer.decode([token])
        row *= 2.2 if text.strip() and text.isascii() and text.isprintable() else 0
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": wants_bos}))
    return folder
