"""Makes the model's own code round as an engine may: after every operation, and before every product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from layerdiff.models.traced.network import name_of, tensors_in
from layerdiff.models.traced.parameters import LazyParameter, Shelf
from layerdiff.models.traced.steps import COPIES, PRODUCTS
from layerdiff.numerics.formats import Array
from layerdiff.numerics.precision import Point
from layerdiff.numerics.rounding import Rounding

_UNROUNDED = COPIES | {
    *("stack", "index", "index_select", "index_put", "index_copy", "index_add", "gather", "scatter", "scatter_add"),
    *("where", "masked_fill", "constant_pad_nd", "repeat", "roll", "flip", "tril", "triu", "fill", "zero"),
    *("neg", "abs", "relu", "clamp", "clamp_min", "maximum", "minimum", "amax", "sort", "histc", "floor", "round"),
    "cumsum",  # of logarithms that are then subtracted from each other, so that no engine keeps it in 16 bits
}
_ACTIVATIONS = {"gelu", "silu", "sigmoid", "tanh", "softplus", "erf"}
_CHOICES = {"topk", "max", "argmax"}
_NEAR_TIE = 6.0  # in units of the noise of one score


class Rounder(TorchDispatchMode):
    """One lane of a `Rounding`. All noisy lanes must follow the exact one, whose `scores` they share."""

    def __init__(self, rounding: Rounding, lane: int, shelf: Shelf, scores: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rounding, self.shelf, self.scores = rounding, shelf, scores
        self.noisy = bool(lane and rounding.samples)
        self._random = np.random.default_rng(lane)
        self._choices = 0
        self._after_softmax = False
        self._absorbed = 0.0
        self._varying: Any = WeakIdKeyDictionary()
        self._parameters: Any = WeakIdKeyDictionary()

    def follow(self, *tensors: Tensor) -> None:
        """Say that these depend on the tokens. A tensor that does not is rounded once, where it is used."""
        for tensor in tensors:
            self._varying[tensor.untyped_storage()] = True

    def absorb(self, drawn: Array, exact: Array) -> None:
        """Engines may apply the projection that expands a latent cache to the queries and to the result instead.

        Its error is then as large as that of these keys and values, and does not shrink in the mean over the keys.
        """
        errors = np.linalg.norm(drawn - exact, axis=1) / np.linalg.norm(exact, axis=1)
        self._absorbed = float(np.median(np.nan_to_num(errors)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, run = name_of(func), partial(func, **(kwargs or {}))
        tensors = list(tensors_in(*args))
        if name.startswith("new_") or name.endswith("_like") or not any(map(self._varies, tensors)):
            return self._constant(name, run, args, tensors)
        if func.is_view:
            return run(*args)
        if name in PRODUCTS:
            result = self._product(run, args)
        elif name in _CHOICES and len(args) > 1 and args[0].is_floating_point():
            result = self._choose(name, run, args)
        elif name == "embedding":
            result = self._off_by(self.shelf.doubts.get(self._parameter(args[0]) or "", 0.0), run(*args))
        elif name in _UNROUNDED:
            result = run(*args)
        else:
            self._after_softmax |= name == "softmax"
            point: Point = "activation" if name in _ACTIVATIONS else "intermediate"
            result = run(*(self._prepared(each, point) for each in args))
            first = next(tensors_in(result), None)
            if first is not None:
                first.copy_(self._at(point, first))
        self.follow(*tensors_in(result))
        return result

    def _varies(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, LazyParameter) and tensor.untyped_storage() in self._varying

    def _parameter(self, tensor: Tensor) -> str | None:
        """The parameter that a tensor was made from."""
        if isinstance(tensor, LazyParameter):
            return tensor.path
        path: str | None = self._parameters.get(tensor.untyped_storage())
        return path

    def _constant(self, name: str, run: Callable[..., Any], args: Any, tensors: list[Tensor]) -> Any:
        if name in ("cos", "sin", "polar"):
            args = (*args[:-1], self._changed(args[-1], self._angles))
        result = run(*args)
        if path := next(filter(None, map(self._parameter, tensors)), None):
            for each in tensors_in(result):
                self._parameters[each.untyped_storage()] = path
        return result

    def _angles(self, angles: Array) -> Array:
        """An angle has the relative error of its frequency, and that of its own rounding."""
        return self.rounding.at("angle", self.rounding.frequencies(angles.astype(np.float64)))

    def _prepared(self, value: Any, point: Point) -> Any:
        """An argument as an engine would hold it."""
        if not isinstance(value, Tensor):
            return value
        if self._varies(value):
            return self._at(point, value) if point == "activation" else value
        return self._at("weight" if self._parameter(value) else "table", value)

    def _product(self, run: Callable[..., Any], args: Any) -> Tensor:
        *added, left, right = args
        terms, right = left.shape[-1], right.mT
        total: Point = "partial_sum"
        doubt = 0.0
        if self._varies(left) and self._varies(right):
            # Keys come as `[heads, keys, size]`, and values with their keys last.
            mixing, self._after_softmax = self._after_softmax, False
            total = "mix_sum" if mixing else total
            left = self._at("probability" if mixing else "query", left)
            left = self._changed(left, partial(self.rounding.terms, total, count=terms))
            right = self._at("cache", right.mT).mT if mixing else self._at("cache", right)
            left, doubt = (left, self._absorbed) if mixing else (self._off_by(self._absorbed, left), 0.0)
        elif self._varies(left):
            left = self._operand(left, right)
        else:
            right = self._operand(right, left)
        result = run(*(self._prepared(each, "intermediate") for each in added), left, right.mT)
        result = self._off_by(doubt, result)
        return self._at("intermediate", self._changed(result, partial(self.rounding.terms, total, count=terms)))

    def _operand(self, values: Tensor, weight: Tensor) -> Tensor:
        path = self._parameter(weight)
        if path is None:
            return self._at("table", values)
        stored = self.shelf.store.tensors[self.shelf.weights[path].name]
        return self._changed(
            self._off_by(self.shelf.doubts.get(path, 0.0), values),
            lambda each: self.rounding.operand(each, stored.type, stored.block),
        )

    def _off_by(self, error: float, values: Tensor) -> Tensor:
        if not (error and self.noisy):
            return values
        return self._changed(values, lambda each: each * (1 + error * self._random.choice((-1, 1), each.shape)))

    def _choose(self, name: str, run: Callable[..., Any], args: Any) -> Any:
        """A healthy engine may break a near tie either way, however few draws happen to. So each draw breaks it."""
        scores = args[0]
        count, axis = (args[1], args[2] if len(args) > 2 else -1) if name == "topk" else (1, args[1])
        if not self.noisy:
            self.scores.append(scores.clone())
            return run(*args)
        exact = self.scores[self._choices] if self._choices < len(self.scores) else None
        self._choices += 1
        last = isinstance(axis, int) and scores.ndim > 1 and axis % scores.ndim == scores.ndim - 1
        if exact is None or exact.shape != scores.shape or not last or count >= scores.shape[-1]:
            return run(*args)
        best, order = exact.topk(count + 1)
        # A draw of few scores can be small by chance, so a row has at least the noise of the typical row.
        drawn = self._at("intermediate", scores).gather(-1, order)
        moved = ((drawn - best) / best.abs().amax(-1, keepdim=True)).nan_to_num(0, 0, 0).square().mean(-1)
        noise = moved.clamp(min=moved.quantile(0.5)).sqrt() * best.abs().amax(-1)
        tied = best[..., -2] - best[..., -1] <= _NEAR_TIE * noise
        leaving = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, order[..., -2:-1], tied[..., None])
        return run(scores.masked_fill(leaving, -torch.inf), *args[1:])

    def _at(self, point: Point, tensor: Tensor) -> Tensor:
        return self._changed(tensor, partial(self.rounding.at, point))

    def _changed(self, tensor: Tensor, change: Callable[[Array], Array]) -> Tensor:
        if tensor.is_complex():
            return torch.view_as_complex(self._changed(torch.view_as_real(tensor.resolve_conj()), change))
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        lanes = change(np.ascontiguousarray(tensor.detach().numpy())[None])
        return torch.from_numpy(np.ascontiguousarray(lanes[-self.noisy])).to(tensor.dtype).view(tensor.shape)
