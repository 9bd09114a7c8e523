"""Watches the inside of attention, where no module's output shows. It computes nothing in the model's place."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerdiff.capturing.transformers.session import Session

_FUSED = re.compile("sdpa|flash|flex")
_MASKED = -1000.0
_ADDS = {"add", "add_", "__add__", "__iadd__", "__radd__"}
_FILLS = {"masked_fill", "masked_fill_", "where"}


def watch_attention(
    session: Session,
    rotary: bool,
    attend: Callable[..., Any],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Any,
    **options: Any,
) -> Any:
    """Call `attend` with what follows it. Queries, keys and values are `[batch, heads, rows, size]`."""
    hold, count, rows = session.holding.hold, session.count, key.shape[2]
    if rotary:
        hold("q_rope", query)
    # A static cache has spare rows at its end. Any other ends with this call's rows, and may have dropped early ones.
    used = session.stop if rows > session.stop and getattr(session.cache, "is_compileable", False) else rows
    if used >= count:
        own_keys, own_values = key, value
        if rows > count:
            own_keys, own_values = key.narrow(2, used - count, count), value.narrow(2, used - count, count)
        if rotary:  # where a cache is in use, this was seen on its way in
            hold("k_rope", own_keys, replace=False)
        hold("k_cache", own_keys)
        hold("v_cache", own_values)
    shape = (*query.shape[:3], rows)

    def hold_by_key(role: str, values: Tensor) -> None:
        if used <= session.stop:  # otherwise no position belongs to each column
            hold(role, values[..., :used].squeeze(0))

    if _FUSED.search(session.attention):
        result = attend(query, key, value, *rest, **options)
    else:
        with _ScoreWatcher(shape, rest[0] if rest else None, partial(hold_by_key, "scores")):
            result = attend(query, key, value, *rest, **options)
    if isinstance(result, tuple) and isinstance(result[-1], Tensor) and result[-1].shape == shape and len(result) > 1:
        hold_by_key("probs", result[-1])
    return result


class _ScoreWatcher(TorchFunctionMode):
    """The scores are what first meets a mask or a softmax, however the attention function was written."""

    def __init__(self, shape: tuple[int, ...], mask: Any, found: Callable[[Tensor], None]) -> None:
        self._shape, self._mask = shape, mask
        self._found: Callable[[Tensor], None] | None = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.where takes its condition first; everything else takes the scores first.
        values = args[1:] if func is torch.where else args
        if self._found and values and isinstance(values[0], Tensor) and values[0].shape == self._shape:
            name = getattr(func, "__name__", "")
            if name == "softmax" or _is_masking(name, [*values[1:], *(kwargs or {}).values()], self._mask):
                self._found(values[0])
                self._found = None
        return func(*args, **(kwargs or {}))


def _is_masking(name: str, operands: list[Any], given_mask: Any) -> bool:
    if name in _FILLS:
        return bool(operands and (torch.as_tensor(operands[-1]) < _MASKED).all())
    if name in _ADDS and isinstance(mask := operands[0], Tensor):
        return mask is given_mask or bool(((mask == 0) | (mask < _MASKED)).all())
    return False
