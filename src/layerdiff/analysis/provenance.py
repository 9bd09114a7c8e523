"""Identifies the model and the engine of a check."""

import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from layerdiff.models.model import Model

_SAMPLE_BYTES = 256
_INTERPRETERS = ("python", "node", "bash", "sh", "julia")


def fingerprint(model: Model) -> str:
    """A hash of the config, each tensor's name, type and shape, and some bytes from its middle.

    It tells models, fine-tunes and quantisations apart without reading gigabytes. It is no checksum.
    """
    digest = hashlib.sha256(json.dumps(model.files.config.values, sort_keys=True, default=str).encode())
    for name, tensor in sorted(model.files.store.tensors.items()):
        digest.update(repr((name, tensor.type, tensor.shape)).encode())
        with tensor.path.open("rb", buffering=0) as file:
            file.seek(tensor.offset + tensor.size // 2)
            digest.update(file.read(min(_SAMPLE_BYTES, tensor.size // 2)))
    return digest.hexdigest()[:16]


def engine_folder(command: str | Sequence[str | os.PathLike[str]]) -> Path:
    """Where the source of a command's engine is: by its script or program, or else in the working folder."""
    words = shlex.split(command) if isinstance(command, str) else [os.fspath(each) for each in command]
    if words and Path(words[0]).name.rstrip("0123456789.") in _INTERPRETERS:
        script = next((word for word in words[1:] if not word.startswith("-")), "")
        return Path(script).parent if os.path.isfile(script) else Path()
    # A bare name is a launcher such as make or cargo, which builds what is here.
    return Path(words[0]).parent if words and os.sep in words[0] and shutil.which(words[0]) else Path()
