"""Follows one sequence through a model's forward calls, and writes its trace."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from layerdiff.errors import InputError
from layerdiff.trace.recorder import Recorder

# Small tensors are written in batches. Between matmuls, which empty the processor's caches, each write costs far more.
_BATCH_BYTES = 1 << 20
# The caller may get these, and a cache is written to again.
_ALWAYS_COPIED = {"k_cache", "v_cache", "probs", "out"}


class Session:
    def __init__(self, model: Any, path: Path, engine: str = "transformers") -> None:
        self.path, self._engine = path, engine
        self._dtype = model.dtype
        self.attention = str(model.config._attn_implementation)
        self.recorder = self._open()
        self.start = self.stop = 0
        """The positions of the current call."""
        self.layer: int | None = None
        self.past_attention = False
        """Whether the current layer has finished its attention."""
        self.borrowing = False
        """Whether the current layer is known to leave its tensors alone, so that they need no copy."""
        self.cache: Any = None
        self._cached = 0
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0

    @property
    def count(self) -> int:
        return self.stop - self.start

    def begin_call(self, ids: Tensor | None, mask: Any, cache: Any) -> None:
        if ids is None:
            raise InputError("The model was called with no input_ids, so nothing can be replayed. Pass token ids.")
        if ids.numel() != ids.shape[-1]:
            raise InputError("A capture holds one sequence. Use a batch of one, and no beam search.")
        if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all():
            raise InputError("The attention_mask hides some tokens as padding. Capture an input with no padding.")
        self.flush()
        cached = _length(cache)
        # The cache's own count may be the fault, so it is only asked whether it changed since the last call.
        continues = cache is not None and cached == self._cached and (cached > 0 or cache is self.cache)
        if cached and not continues:
            raise InputError(
                "The cache was filled or cut outside the captured calls. "
                "Capture from the first token on, with no assisted decoding."
            )
        if self.stop and not continues:
            self.recorder.close()
            self.recorder, self.stop = self._open(), 0
        self.start, self.stop, self.cache = self.stop, self.stop + ids.numel(), cache
        self.recorder.begin_call(ids)
        if not self.start and (precision := _hidden_precision(ids.device, self._dtype)):
            self.recorder.describe(precision=precision)

    def end_call(self) -> None:
        self._cached = _length(self.cache)
        self.flush()

    def record_logits(self, output: Any, options: dict[str, Any]) -> None:
        logits = output.logits if hasattr(output, "logits") else next(each for each in output if each.ndim > 1)
        rows, kept = logits.reshape(-1, logits.shape[-1]), options.get("logits_to_keep")
        every = range(self.start, self.stop)
        positions = [every[index] for index in kept.tolist()] if isinstance(kept, Tensor) else every[-len(rows) :]
        self.recorder.record("logits", rows, positions=None if positions == every else positions)

    def hold(self, role: str, values: Tensor, *, replace: bool = True) -> None:
        """Keep a copy, tokens first: of a module that runs twice, the last result is the one that counts."""
        name = role if self.layer is None else f"layers.{self.layer}.{role}"
        if replace or name not in self._held:
            if self.borrowing and role not in _ALWAYS_COPIED:
                self._held[name] = values
                self._held_bytes += values.nbytes
                return
            plain = values.detach() if values.requires_grad else values
            self._held[name] = plain.clone(memory_format=torch.contiguous_format)
            self._held_bytes += values.nbytes

    def end_layer(self) -> None:
        self.layer, self.borrowing = None, False
        if self._held_bytes > _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        held, size, count = self._held, self._held_bytes, self.count
        self._held, self._held_bytes = {}, 0
        if held:
            rows = (
                (name, values if name.endswith(("scores", "probs")) else values.reshape(count, -1))
                for name, values in held.items()
            )
            self.recorder.record_copies(rows, size, next(iter(held.values())).device)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self.recorder.close()

    def _open(self) -> Recorder:
        versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
        return Recorder(self.path, engine=self._engine, attention=self.attention, versions=versions)


def _length(cache: Any) -> int:
    """0 for a recurrent state, which does not count its tokens."""
    try:
        return int(cache.get_seq_length())
    except (AttributeError, ValueError):
        return 0


def _hidden_precision(device: torch.device, dtype: torch.dtype) -> str | None:
    """Rounding that the types of the tensors do not show."""
    if torch.is_autocast_enabled(device.type):
        return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    allows_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
    return "tf32" if allows_tf32 and dtype == torch.float32 else None
