"""Writes a trace from Python."""

import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from layerdiff.errors import InputError
from layerdiff.trace.arrays import to_stored
from layerdiff.trace.folder import DATA, FORMAT, INDEX, VERSION, is_trace_folder


class Recorder:
    """Records tensors from NumPy, PyTorch, JAX, MLX or tinygrad.

    Each tensor is on disk when `record` returns, so the engine may reuse its buffer, or crash. Without a path, the
    recorder writes to `LAYERDIFF_TRACE`, and does nothing where that is not set. It replaces an older trace.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, **metadata: Any) -> None:
        target = path or os.environ.get("LAYERDIFF_TRACE")
        self.path = Path(target) if target else None
        self._call: int | None = None
        self._lock = threading.Lock()
        if self.path is None:
            return
        prepare_folder(self.path)
        self._index = (self.path / INDEX).open("w", encoding="utf-8", buffering=1)
        self._data = (self.path / DATA).open("wb")
        self._write({"format": FORMAT, "version": VERSION, "metadata": metadata})

    def begin_call(self, tokens: Any) -> None:
        """Start a forward call on these token ids. What is recorded next belongs to it."""
        if self.path is None:
            return
        ids = to_stored(tokens)[0].reshape(-1).tolist()
        with self._lock:
            self._call = 0 if self._call is None else self._call + 1
            self._write({"call": self._call, "tokens": ids})

    def record(self, name: str, array: Any, *, positions: Iterable[int] | None = None, **attributes: Any) -> None:
        """Record `[tokens, width]` values. Give `positions` unless the rows are the call's tokens, or its last one."""
        if self.path is None:
            return
        stored, type_name = to_stored(array)
        entry: dict[str, Any] = {"name": name, "type": type_name, "shape": stored.shape}
        if positions is not None:
            entry["positions"] = [int(position) for position in positions]
        with self._lock:
            entry["offset"] = self._data.tell()
            if self._call is not None:
                entry["call"] = self._call
            self._data.write(stored.reshape(-1).data)
            self._data.flush()
            self._write(attributes | entry)

    def describe(self, **metadata: Any) -> None:
        """Add to the trace's metadata."""
        if self.path is not None:
            with self._lock:
                self._write({"metadata": metadata})

    def close(self) -> None:
        if self.path is not None:
            self._data.close()
            self._index.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, entry: dict[str, Any]) -> None:
        self._index.write(json.dumps(entry) + "\n")


def prepare_folder(path: Path) -> None:
    """Make sure that writing a trace at `path` can destroy nothing but an older trace."""
    if path.exists() and not is_trace_folder(path) and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not a trace, so it was left alone. Choose another path.")
    path.mkdir(parents=True, exist_ok=True)
