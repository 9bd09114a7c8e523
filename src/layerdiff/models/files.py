"""Finds a model's files, and opens their config and the index of their tensors."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.models.config import Config
from layerdiff.weights.safetensors_file import read_safetensors
from layerdiff.weights.stacks import with_slices
from layerdiff.weights.store import Store
from layerdiff.weights.tensor import StoredTensor

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    """A folder or a GGUF file."""
    config: Config
    store: Store
    metadata: dict[str, Any] = field(default_factory=dict)
    """All the metadata of a GGUF file."""

    @property
    def is_gguf(self) -> bool:
        return self.path.is_file()


def open_files(model: str | os.PathLike[str]) -> ModelFiles:
    """Open a Hugging Face id, a model folder or a GGUF file."""
    path = Path(model).expanduser()
    if path.is_dir():
        return _open_folder(path)
    if path.is_file() and path.suffix in (".safetensors", ".json"):
        return _open_folder(path.parent)
    if path.is_file():
        from layerdiff.models.gguf_config import gguf_config
        from layerdiff.weights.gguf_file import read_gguf

        file = read_gguf(path)
        return ModelFiles(path, gguf_config(file, str(path)), Store(with_slices(file.tensors)), file.metadata)
    if isinstance(model, str) and _HUB_ID.fullmatch(model) and path.suffix != ".gguf":
        return _open_hub(model)
    raise InputError(f"The model {model} does not exist. Pass a Hugging Face id, a model folder or a GGUF file.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Pass the folder that holds the whole model.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it or download it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Correct it or download it again.")
    return content


def _open_folder(folder: Path) -> ModelFiles:
    config = Config(read_json(folder / "config.json"), str(folder / "config.json"))
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        shards = [folder / "model.safetensors"]
    elif index.exists():
        shards = sorted({folder / Path(str(name)).name for name in read_json(index).get("weight_map", {}).values()})
    else:
        shards = sorted(folder.glob("*.safetensors"))
    if not shards:
        raise InputError(
            f"{folder} holds no .safetensors file. Save the model with save_pretrained, or pass a GGUF file."
        )
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        if not shard.is_file():
            raise InputError(f"The shard {shard} is missing. Copy or download the model again.")
        tensors |= read_safetensors(shard)
    return ModelFiles(folder, config, Store(with_slices(tensors)))


def _open_hub(model_id: str) -> ModelFiles:
    import huggingface_hub

    # A cached model needs no network, and a check must not change with the next upload.
    cached = huggingface_hub.try_to_load_from_cache(model_id, "config.json")
    if isinstance(cached, str):
        try:
            return _open_folder(Path(cached).parent)
        except InputError:
            pass  # only a part of it is cached
    try:
        folder = huggingface_hub.snapshot_download(model_id, allow_patterns=_HUB_FILES, ignore_patterns="*/*")
    except Exception as error:  # the hub's errors come from several libraries and share no base class
        raise InputError(
            f"{model_id} is not a file or folder here, and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the spelling and the network; for a gated model, run `hf auth login`."
        ) from error
    return _open_folder(Path(folder))
