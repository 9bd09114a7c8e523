"""Gives each fused step its weights and its cache on the card."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import triton
from torch import Tensor

from layerdiff.engine.constants import rope_tables, stored_rows
from layerdiff.engine.cuda.attention import Attention, Layout
from layerdiff.engine.cuda.functions import Scaling, normalise
from layerdiff.engine.cuda.heads import Side, Turning
from layerdiff.engine.cuda.launching import constant
from layerdiff.engine.cuda.matrices import FLOATS, READERS, WEIGHT_TYPES, Matrix, pack
from layerdiff.engine.cuda.projection import Product, Projection
from layerdiff.engine.cuda.tiles import look_up
from layerdiff.engine.steps import Attend, Heads, LookUp, Normalise, Plain, Project, Route, Step
from layerdiff.graph.operations import Norm
from layerdiff.graph.rope import Rope
from layerdiff.models.model import Model
from layerdiff.weights.store import Weight


@dataclass(frozen=True)
class Call:
    tokens: Tensor
    start: Tensor
    """Holds the position of the first token."""
    reach: int
    """No less than that position."""


Launch = Callable[..., Sequence[Tensor]]
"""Takes the call and a step's inputs, and gives its outputs."""


class Program:
    def __init__(self, model: Model, steps: Sequence[Step], context: int, device: torch.device) -> None:
        self._store, self._context, self._device = model.store, context, device
        self._matrix, self._turning = cache(self._load_matrix), cache(self._load_turning)
        sizes = Counter[str]()
        for tensor in model.store.tensors.values():
            sizes[tensor.type if tensor.type in FLOATS else "float16"] += tensor.size
        self.operand_name = sizes.most_common(1)[0][0]
        """The type of the cache, and of both sides of a product for several tokens."""
        self._operand_type = FLOATS[self.operand_name]
        self._read_wide = {
            name
            for step in steps
            for index, name in enumerate(step.inputs)
            if index or not isinstance(step, Project) or step.norm
        } | {"logits"}
        self.attentions: dict[str, Attention] = {}
        """By their output."""
        with ThreadPoolExecutor(READERS) as pool:
            self.launches = list(pool.map(self._launch, steps))

    def _launch(self, step: Step) -> Launch | None:
        if isinstance(step, Plain):
            return None
        if isinstance(step, LookUp):
            tables = tuple(self._matrix(each) for each in (step.table, step.position_table) if each)
            return lambda call: [look_up(tables, step.scale, call.tokens, call.start)]
        if isinstance(step, Normalise):
            norm = self._scaling(step.norm)
            return lambda call, source, stream=None: [normalise(source, norm, stream, torch.float32)]
        if isinstance(step, Project):
            projection = self._projection(step, self._result_type(step))
            return lambda call, *inputs: projection(*inputs)
        if isinstance(step, Attend):
            attention = self.attentions[step.outputs[0]] = self._attention(step)
            return lambda call, q, k, v: [attention(q, k, v, call.start, call.reach)]
        assert isinstance(step, Route)
        types = self._operand_type, torch.float32
        experts = [list(map(self._projection, expert, types)) for expert in step.experts]
        return lambda call, source, weights: [_mixture(experts, source, weights)]

    def _result_type(self, step: Step) -> torch.dtype:
        """What only a product reads is stored as that would cast it."""
        return self._operand_type if self._read_wide.isdisjoint(step.outputs) else torch.float32

    def _load_matrix(self, weight: Weight) -> Matrix:
        if self._store.tensors[weight.name].type not in WEIGHT_TYPES:
            weight = weight.viewed(np.asarray)  # which is read as float32
        type_name, rows = stored_rows(weight, self._store)
        return pack(type_name, torch.from_numpy(rows).to(self._device))

    def _vector(self, weight: Weight, offset: float = 0.0) -> Tensor:
        return torch.tensor(weight.read(self._store) + offset, dtype=torch.float32, device=self._device)

    def _scaling(self, norm: Norm | None) -> Scaling:
        if norm is None:
            return Scaling()
        bias = self._vector(norm.bias) if norm.bias else None
        return Scaling(self._vector(norm.weight, norm.offset), bias, constant(norm.epsilon), constant(norm.centred))

    def _projection(self, step: Project, result_type: torch.dtype) -> Projection:
        products = [
            Product(self._matrix(each.weight), self._vector(each.bias) if each.bias else None, constant(each.cap))
            for each in step.linears
        ]
        return Projection(self._scaling(step.norm), tuple(products), step.activation, self._operand_type, result_type)

    def _load_turning(self, rope: Rope) -> Turning:
        cosines, sines = np.concatenate(rope_tables(rope, self._store, self._context)).swapaxes(0, 1)
        table = np.zeros((len(cosines), 2, rope.head_size), np.float32)
        table[:, 0] = 1
        for members, sign in zip(rope.pairs, (-1, 1), strict=True):
            table[:, 0, members], table[:, 1, members] = cosines, sign * sines
        numbers = rope.rotated, rope.pairing == "adjacent", rope.short_length, len(table) - self._context
        return Turning(torch.from_numpy(table).to(self._device), *map(constant, numbers))

    def _side(self, heads: Heads) -> Side:
        turning = self._turning(heads.rope) if heads.rope else None
        return Side(self._scaling(heads.norm), turning, constant(heads.count))

    def _attention(self, step: Attend) -> Attention:
        shape = self._context, step.keys.count * step.head_size
        keys, values = (torch.zeros(shape, dtype=self._operand_type, device=self._device) for _ in range(2))
        padded = max(triton.next_power_of_2(step.head_size), 16)
        numbers = step.head_size, padded, step.scale, step.cap, step.window or 1 << 30
        layout = Layout(self._side(step.queries), self._side(step.keys), keys, values, *map(constant, numbers))
        return Attention(layout, self._result_type(step))


def _mixture(experts: Sequence[Sequence[Projection]], source: Tensor, weights: Tensor) -> Tensor:
    total, used = torch.zeros_like(source), weights.cpu() != 0
    for index in used.any(dim=0).nonzero()[:, 0].tolist():
        (gated, down), rows = experts[index], used[:, index].nonzero()[:, 0].to(source.device)
        total[rows] += down(*gated(source[rows]))[0] * weights[rows, index, None]
    return total
