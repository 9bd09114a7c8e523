"""Follows a sequence, or a batch, through a model's forward calls, and writes its trace."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from layerdiff.capturing.transformers.arrangement import Arrangement
from layerdiff.capturing.transformers.holding import Holding
from layerdiff.errors import InputError
from layerdiff.trace.recorder import Recorder

# Small tensors are written in batches. Between matmuls, which empty the processor's caches, each write costs far more.
_BATCH_BYTES = 1 << 20


class Session:
    def __init__(self, model: Any, path: Path, arrangement: Arrangement, engine: str = "transformers") -> None:
        self.path, self._arrangement, self._engine = path, arrangement, engine
        self._dtype = model.dtype
        self.attention = str(model.config._attn_implementation)
        self.recorder = self._open()
        self.start = self.stop = 0
        """The positions of the current call."""
        self.holding = Holding()
        self.cache: Any = None
        self.batch, self.batched = 1, False
        """The number of rows of the batch, and whether there is anything but one unpadded sequence."""
        self._cached = 0
        self._cached_rows: list[str] = []

    @property
    def count(self) -> int:
        return self.stop - self.start

    def begin_call(self, given: dict[str, Any], cache: Any) -> None:
        """`given` are the call's arguments by name."""
        ids, mask, positions = map(given.get, ("input_ids", "attention_mask", "position_ids"))
        if ids is None:
            raise InputError("The model was called with no input_ids, so nothing can be replayed. Pass token ids.")
        self.flush()
        self.holding.begin_call()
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
        if continues and self.batch > 1 and _rows_of(cache) != self._cached_rows:
            raise InputError("The cache's sequences were reordered between calls. Capture with no beam search.")
        self.start, self.stop, self.cache = self.stop, self.stop + ids.shape[-1], cache
        self.batch = ids.numel() // ids.shape[-1]
        mask, positions = (each if isinstance(each, Tensor) and each.ndim == 2 else None for each in (mask, positions))
        self.batched = (
            (self.batched and continues)
            or self.batch > 1
            or (mask is not None and not mask.all())
            or (positions is not None and self.count > 1 and bool((positions.diff() < 0).any()))
        )
        self.recorder.begin_call(ids, mask=mask if self.batched else None)
        if self.batched and positions is not None:
            self.recorder.record("position_ids", positions)
        if not self.start and (precision := _hidden_precision(ids.device, self._dtype)):
            self.recorder.describe(precision=precision)

    def end_call(self) -> None:
        self._cached = _length(self.cache)
        self._cached_rows = _rows_of(self.cache) if self.batch > 1 else []
        self.flush()

    def record_logits(self, output: Any, options: dict[str, Any]) -> None:
        logits = output.logits if hasattr(output, "logits") else next(each for each in output if each.ndim > 1)
        rows, kept = logits.reshape(-1, logits.shape[-1]), options.get("logits_to_keep")
        if self.batched:
            if not isinstance(kept, Tensor):  # a batch's rows can only be all of the call's, or its last ones
                self.recorder.record("logits", logits)
            return
        every = range(self.start, self.stop)
        positions = [every[index] for index in kept.tolist()] if isinstance(kept, Tensor) else every[-len(rows) :]
        self.recorder.record("logits", rows, positions=None if positions == every else positions)

    def end_layer(self) -> None:
        self.holding.end_layer()
        if self.holding.size > _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        size, held = self.holding.size, self.holding.release()
        if held:
            rows = self._arrangement.as_rows(held, self.batch, self.count)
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


def _rows_of(cache: Any) -> list[str]:
    """A mark of what each row of the batch has in the last layer of a cache. As text, NaN equals itself."""
    keys = getattr(cache.layers[-1], "keys", None) if getattr(cache, "layers", None) else None
    return [] if keys is None else list(map(repr, keys[:, 0, :, 0].float().sum(-1).tolist()))


def _hidden_precision(device: torch.device, dtype: torch.dtype) -> str | None:
    """Rounding that the types of the tensors do not show."""
    if torch.is_autocast_enabled(device.type):
        return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    allows_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 and dtype == torch.float32 else None
