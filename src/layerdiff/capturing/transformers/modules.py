"""Records what enters and leaves each module of any model, under the module's path."""

import inspect
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module

from layerdiff.capturing.transformers.arrangement import Arrangement
from layerdiff.capturing.transformers.session import Session
from layerdiff.models.traced.loading import cache_of
from layerdiff.models.traced.network import has_boundaries, main_tensor


@contextmanager
def recording_modules(whole: Any, path: Path) -> Iterator[Session]:
    """Its hooks run after any of the user's, and so see what the model goes on with."""
    with closing(Session(whole, path, Arrangement(), engine="torch_modules")) as session, ExitStack() as undo:
        watcher = _Watcher(session, whole)
        for name, module in whole.named_modules():
            if has_boundaries(name, module):
                enter = partial(watcher.enter, name) if name else watcher.begin
                leave = partial(watcher.leave, name) if name else watcher.end
                undo.callback(module.register_forward_pre_hook(enter, with_kwargs=True).remove)
                undo.callback(module.register_forward_hook(leave, with_kwargs=True).remove)
        yield session


class _Watcher:
    def __init__(self, session: Session, whole: Any) -> None:
        self.session, self.head = session, whole.get_output_embeddings()
        self.parameters = list(inspect.signature(type(whole).forward).parameters)[1:]
        self.running = self.head_rows_known = False
        self.turns: Counter[str] = Counter()
        self.token_axes: dict[str, int] = {}
        self.seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def begin(self, module: Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        given = dict(zip(self.parameters, arguments, strict=False)) | options
        self.session.begin_call(given, cache_of(given))
        self.running, self.head_rows_known = True, not isinstance(given.get("logits_to_keep"), Tensor)
        self.turns.clear()
        self.seen.clear()

    def end(self, module: Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        self.running = False
        if isinstance(output, dict) and (cache := cache_of(output)) is not None:
            self.session.cache = cache
        self.session.end_call()
        if self.head is not None:
            self.session.record_logits(output, options)

    def enter(self, name: str, module: Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.turns[name] += 1
        tensor = main_tensor((arguments, options))
        # An input that was recorded before is not taken for what this module should have got, which may be another.
        if tensor is not None and id(tensor) not in self.seen:
            self._record(f"{name}.input", name, module, tensor)

    def leave(self, name: str, module: Module, arguments: Any, options: Any, output: Any) -> None:
        if (tensor := main_tensor(output)) is not None:
            self._record(name, name, module, tensor)

    def _record(self, label: str, name: str, module: Module, tensor: Tensor) -> None:
        if self.running and (self.head_rows_known or module is not self.head):
            self.seen[id(tensor)] = tensor
            attributes: dict[str, Any] = {"turn": self.turns[name] - 1} if self.turns[name] > 1 else {}
            self.session.recorder.record(label, self._own_rows(label, tensor), **attributes)

    def _own_rows(self, label: str, tensor: Tensor) -> Tensor:
        """Latent attention runs a module on its whole cache. The first call shows which axis holds the tokens."""
        session = self.session
        axes = [axis for axis, size in enumerate(tensor.shape) if size == session.count]
        if not session.start and len(axes) == 1 and axes[0]:
            self.token_axes[label] = axes[0]
        axis = self.token_axes.get(label, tensor.ndim)
        if session.start and axis < tensor.ndim and tensor.shape[axis] == session.stop:
            return tensor.narrow(axis, session.start, session.count)
        return tensor
