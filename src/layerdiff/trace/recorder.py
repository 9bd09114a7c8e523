"""Writes a trace from Python."""

import atexit
import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerdiff.errors import InputError
from layerdiff.trace.arrays import to_stored
from layerdiff.trace.folder import DATA, FORMAT, INDEX, VERSION, is_trace_folder
from layerdiff.trace.staging import Batch, Entry, Snapshot, Staging, gpu_of, refuse_graph_capture, stored_pieces


class Recorder:
    """Records tensors from NumPy, PyTorch, JAX, MLX or tinygrad.

    Each tensor is on disk when `record` returns, so the engine may reuse its buffer, or crash. Without a path, the
    recorder writes to `LAYERDIFF_TRACE`, and does nothing where that is not set. It replaces an older trace.
    With a `rank`, it writes into a folder of its own inside the path, so that all ranks can be given the same one.
    `ranks` must then give their number, so that a check refuses a folder in which some are missing or left over.

    A PyTorch tensor on a GPU is copied on the device at once, and reaches the disk when the staging memory is full,
    at `flush`, at `close` or at exit.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, rank: int | None = None, **metadata: Any) -> None:
        target = path or os.environ.get("LAYERDIFF_TRACE")
        self.path = Path(target) if target else None
        self._call: int | None = None
        self._lock = threading.Lock()
        if self.path is None:
            return
        if rank is not None:
            if not 0 <= rank < metadata.get("ranks", 0):  # or an earlier, larger run's folders would pass as this one's
                raise InputError(f"Rank {rank} needs the number of ranks, as in Recorder(rank=0, ranks=2).")
            self.path /= f"rank{rank}"
        self._staging = Staging()
        check_replaceable(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        # New files, since the old ones may be links, or still open in an earlier writer.
        for name in (DATA, INDEX):
            (self.path / name).unlink(missing_ok=True)
        self._index = (self.path / INDEX).open("x", encoding="utf-8", buffering=1)
        self._data, self._size = (self.path / DATA).open("xb", buffering=1 << 20), 0
        self._write({"format": FORMAT, "version": VERSION, "metadata": metadata})
        atexit.register(self.close)

    def begin_call(self, tokens: Any, *, mask: Any = None, sequences: Any = None) -> None:
        """Start a forward call on these token ids. What is recorded next belongs to it.

        A batch is `[batch, tokens]`, with a `mask` that is 0 at padding, or packed, with each token's `sequences`.
        """
        if self.path is None:
            return
        ids = to_stored(tokens)[0]
        with self._lock:
            self._call = 0 if self._call is None else self._call + 1
            self._write({"call": self._call, "tokens": ids.reshape(-1).tolist()})
        rows = ids if ids.ndim > 1 and len(ids) > 1 else None
        for name, values in (("tokens", rows), ("attention_mask", mask), ("sequence", sequences)):
            if values is not None:
                self.record(name, values)

    def record(self, name: str, array: Any, *, positions: Iterable[int] | None = None, **attributes: Any) -> None:
        """Record `[tokens, width]` values. Give `positions` unless the rows are the call's tokens, or its last one."""
        if self.path is None:
            return
        entry: Entry = dict(attributes)
        if positions is not None:
            entry["positions"] = [int(position) for position in positions]
        with self._lock:
            if self._call is not None:
                entry.setdefault("call", self._call)
            device = gpu_of(array)
            if device and self._make_room(array.nbytes, device):
                self._staging.hold(Batch(entry, [(name, array.detach().clone())], array.nbytes, device))
                return
            # Behind device copies it waits its turn, so that the trace keeps the order of execution.
            if self._staging.waiting and self._make_room((copy := Snapshot.of(array)).values.nbytes, None):
                self._staging.hold(Batch(entry, [(name, copy)], copy.values.nbytes, None))
            else:
                self._write(self._store(entry | {"name": name}, array))

    def record_copies(self, copies: Iterable[tuple[str, Any]], size: int, device: Any) -> None:
        """Record named PyTorch tensors on `device`, `size` bytes in all, that nothing will write to again.

        On a GPU, `copies` is not even iterated until they are written: there the engine waits for each line of Python.
        """
        if self.path is None:
            return
        with self._lock:
            batch = Batch(
                {} if self._call is None else {"call": self._call},
                copies,
                size,
                device if device.type == "cuda" else None,
            )
            fits = batch.device and self._make_room(size, device)
            self._staging.hold(batch)
            if not fits:
                self._drain()

    def flush(self) -> None:
        """Write the copies that wait on a GPU."""
        if self.path is not None:
            with self._lock:
                self._drain()

    def record_gap(self, text: str) -> None:
        """Say what the trace leaves out. A report lists it among what was not checked."""
        if self.path is not None:
            with self._lock:
                self._write({"gap": text})

    def describe(self, **metadata: Any) -> None:
        """Add to the trace's metadata."""
        if self.path is not None:
            with self._lock:
                self._write({"metadata": metadata})

    def close(self) -> None:
        if self.path is not None:
            atexit.unregister(self.close)
            with self._index, self._data:
                self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if self.path is not None and isinstance(error, Exception | KeyboardInterrupt):
            with suppress(OSError):  # it must not hide the engine's own error
                mark_stopped(self.path, f"the engine raised {type(error).__name__}")

    def _make_room(self, size: int, device: Any) -> bool:
        if device:
            refuse_graph_capture()
        if not self._staging.has_room(size, device):
            self._drain()
        return self._staging.has_room(size, device)

    def _drain(self) -> None:
        for batch in self._staging.drain():
            self._write(*[self._store({"name": name} | batch.entry, copy) for name, copy in batch.copies])

    def _store(self, entry: Entry, array: Any) -> Entry:
        """Append the values to the data, and return their entry for the index."""
        entry |= {"shape": tuple(np.shape(array)), "offset": self._size}
        for stored, type_name in stored_pieces(array):
            self._size += self._data.write(stored.reshape(-1).data)
            entry["type"] = type_name
        return entry

    def _write(self, *entries: Entry) -> None:
        self._data.flush()  # a line of the index must never reach the disk before its data
        self._index.write("".join(json.dumps(entry) + "\n" for entry in entries))


def check_replaceable(path: Path) -> None:
    """Make sure that writing a trace at `path` can destroy nothing but an older trace."""
    if path.exists() and not is_trace_folder(path) and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not a trace, so it was left alone. Choose another path.")


def mark_stopped(folder: Path, reason: str) -> None:
    """Say that a trace ends early, so that no later check takes it for a whole run."""
    if is_trace_folder(folder):
        with (folder / INDEX).open("r+b") as index:
            index.truncate(index.seek(index.read().rfind(b"\n") + 1))  # the last line may be unfinished
            index.write(json.dumps({"stopped": reason}).encode() + b"\n")
