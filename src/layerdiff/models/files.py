"""Finds a model's files, and opens their config and the index of their tensors."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.models.config import Config
from layerdiff.untrusted import parse_json, parsing, read_whole, user_path
from layerdiff.weights.safetensors_file import read_safetensors
from layerdiff.weights.stacks import with_slices
from layerdiff.weights.store import Store
from layerdiff.weights.tensor import StoredTensor

_COUNT = re.compile(r"(?:n|num)_(?:\w+_)?(?:(?P<layers>layers?|blocks)|experts|labels)")
_INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    """A folder or a GGUF file."""
    config: Config
    store: Store
    metadata: dict[str, Any] = field(default_factory=dict)
    """All the metadata of a GGUF file."""

    def __post_init__(self) -> None:
        _check_counts(self.config.values, self.config.origin)

    @property
    def is_gguf(self) -> bool:
        return self.path.is_file()


def open_files(model: str | os.PathLike[str]) -> ModelFiles:
    """Open a Hugging Face id, a model folder or a GGUF file."""
    path = user_path(model)
    if path.is_dir():
        return _open_folder(path)
    if path.is_file() and path.suffix in (".safetensors", ".json"):
        return _open_beside(path)
    if path.is_file():
        from layerdiff.models.gguf_config import gguf_config
        from layerdiff.weights.gguf_file import read_gguf

        file = read_gguf(path)
        return ModelFiles(path, gguf_config(file, str(path)), Store(with_slices(file.tensors)), file.metadata)
    if isinstance(model, str) and _HUB_ID.fullmatch(model) and path.suffix != ".gguf":
        return _open_hub(model)
    raise InputError(f"The model {model} does not exist. Pass a Hugging Face id, a model folder or a GGUF file.")


def read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise InputError(f"{path} is missing. Pass the folder that holds the whole model, or a GGUF file itself.")
    with parsing(path, "valid JSON", "Correct it or download it again."):
        content = parse_json(read_whole(path), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Correct it or download it again.")
    return content


def _open_folder(folder: Path) -> ModelFiles:
    config = Config(read_json(folder / "config.json"), str(folder / "config.json"))
    index = folder / _INDEX
    if (folder / "model.safetensors").exists():
        shards = [folder / "model.safetensors"]
    elif index.exists():
        shards = _listed_shards(index)
    else:
        shards = sorted(folder.glob("*.safetensors"))
    if not shards:
        raise InputError(
            f"{folder} holds no .safetensors file. Save the model with save_pretrained, or pass a GGUF file."
        )
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        if not os.path.isfile(shard):
            raise InputError(f"The shard {shard} is missing. Copy or download the model again.")
        part = read_safetensors(shard)
        if repeated := sorted(part.keys() & tensors.keys()):
            other = tensors[repeated[0]].path.name
            raise InputError(
                f"{shard} and {other} both hold {repeated[0]}. Keep one copy of the weights in the folder."
            )
        tensors |= part
    return ModelFiles(folder, config, Store(with_slices(tensors)))


def _check_counts(settings: dict[str, Any], origin: str) -> None:
    """transformers makes an object for each of these before it looks at any weight."""
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_counts(value, origin)
        elif isinstance(value, int | float) and (count := _COUNT.fullmatch(key)):
            (limits.LAYERS if count["layers"] else limits.CLASSES).check(value, origin)


def _open_beside(file: Path) -> ModelFiles:
    """A file stands for its folder, unless that would put another config or other weights in its place."""
    files = _open_folder(file.parent)
    if file.name not in {"config.json", _INDEX, *(tensor.path.name for tensor in files.store.tensors.values())}:
        raise InputError(
            f"{file} is not among the files that the model in its folder loads. "
            "Copy it to a folder of its own, in which the files are called config.json and model.safetensors."
        )
    return files


def _listed_shards(index: Path) -> list[Path]:
    with parsing(index, "an index of shards", "Download it again."):
        names = sorted(set(read_json(index)["weight_map"].values()))
        for name in names:
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise InputError(f"{index} lists {name!r:.200}, which is outside its folder. Correct the index.")
        return [index.parent / name for name in names]


def _open_hub(model_id: str) -> ModelFiles:
    from layerdiff.models import hub

    # A cached model needs no network, and a check must not change with the next upload.
    if cached := hub.cached_folder(model_id):
        with suppress(InputError):  # only a part of it is cached
            return _open_folder(cached)
    return _open_folder(hub.download(model_id))
