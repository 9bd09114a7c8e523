"""Turns fused steps into the stages that a team runs, and gives them their weights, buffers and caches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.engine.backend import Settings
from layerdiff.engine.constants import rope_tables, stored_rows
from layerdiff.engine.cpu import attention, projection
from layerdiff.engine.cpu.functions import ACTIVATIONS, NORM
from layerdiff.engine.cpu.layouts import BLOCK_LAYOUTS, GROUP, pack, panel_bytes
from layerdiff.engine.cpu.native import Memory, kernel, padded, record
from layerdiff.engine.cpu.products import QUANTISED_BYTES, product_kernel
from layerdiff.engine.cpu.target import PANEL
from layerdiff.engine.cpu.team import STAGE
from layerdiff.engine.steps import Attend, Heads, Normalise, Plain, Project, Route, Step
from layerdiff.graph.operations import Linear, Norm
from layerdiff.graph.rope import Rope
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Weight

_PRODUCT_ROWS = 128  # their inputs stay in the second-level cache while the panels pass
_SMALL_ROWS = 8


@dataclass(frozen=True)
class Caches:
    keys: Array
    values: Array

    def read(self, positions: range) -> tuple[Array, Array]:
        """Keys and values `[positions, width]`."""
        panels, lanes = np.divmod(positions, PANEL)
        keys = self.keys[:, panels, :, lanes]
        values = np.moveaxis(self.values[:, :, positions], 2, 0).reshape(*keys.shape[:2], -1)[..., : keys.shape[2]]
        return keys.reshape(len(keys), -1), values.reshape(len(keys), -1)


@dataclass(frozen=True)
class ExpertStages:
    stages: range
    source: Array
    result: Array


class Program:
    def __init__(self, model: Model, steps: Sequence[Step], settings: Settings, threads: int, cache_type: str) -> None:
        self._model, self._settings, self._threads, self._cache_type = model, settings, threads, cache_type
        self.memory = Memory()
        # Weights lie apart, in the order of their use, so that prefetching runs on from each into the next.
        self._weights, self._cache_memory = Memory(), Memory()
        self._scratch: dict[tuple[str, int], Array] = {}
        self._tables: dict[Rope, dict[str, Any]] = {}
        self.stages: list[Array] = []
        self.starts = [0]
        """The first stage of each step, and the end."""
        self.caches: dict[str, Caches] = {}
        self.experts: dict[str, list[ExpertStages]] = {}
        """These and the caches are found by the output of their step."""
        self.buffers = self._assign_buffers(steps)
        """`[rows, at least the width]` for each value that a kernel reads or writes."""
        for step in steps:
            if isinstance(step, Project):
                self._add_projection(step, self._buffers(step.inputs), self._buffers(step.outputs))
            elif isinstance(step, Route):
                self._add_experts(step)
            elif isinstance(step, Attend):
                self._add_attention(step)
            elif isinstance(step, Normalise):
                self._add_normalisation(step)
            self.starts.append(len(self.stages))

    def _assign_buffers(self, steps: Sequence[Step]) -> dict[str, Array]:
        """A buffer is used again once its value has been read, so that all layers work in the same few."""
        fused = {name for step in steps if not isinstance(step, Plain) for name in (*step.inputs, *step.outputs)}
        last_use = {name: index for index, step in enumerate(steps) for name in (*step.inputs, *step.outputs)}
        graph, buffers, free = self._model.graph, {}, defaultdict[int, list[Array]](list)
        for index, step in enumerate(steps):
            for name in filter(fused.__contains__, step.outputs):
                spare, size = free[graph[name].width], 4 * padded(graph[name].width, PANEL)
                buffers[name] = spare.pop() if spare else self.memory.rows(self._settings.rows, size)
            for name in dict.fromkeys((*step.inputs, *step.outputs)):
                if name in fused and last_use[name] == index:
                    free[graph[name].width].append(buffers[name])
        return buffers

    def _add_stage(
        self, function: Callable[..., None], arguments: Array, parts: int, rows: int, fewest_rows: int = 1
    ) -> None:
        address = self.memory.place(arguments, arguments.dtype)
        self.stages.append(np.array((kernel(function).address, address, parts, rows, fewest_rows), STAGE))

    def _buffers(self, names: Sequence[str]) -> list[Array]:
        return [self.buffers[name] for name in names]

    def _shared(self, purpose: str, count: int, size: int) -> Array:
        """Scratch rows that all steps share."""
        if (purpose, size) not in self._scratch:
            self._scratch[purpose, size] = self.memory.rows(count, size)
        return self._scratch[purpose, size]

    def _vector(self, weight: Weight | None, offset: float = 0.0) -> int:
        if weight is None:
            return 0
        return self.memory.place(weight.read(self._model.store) + offset, length=padded(weight.shape[0], PANEL))

    def _norm(self, norm: Norm | None) -> Array:
        if norm is None:
            return record(NORM)
        weight, bias, size = self._vector(norm.weight, norm.offset), self._vector(norm.bias), norm.weight.shape[0]
        return record(NORM, size=size, weight=weight, bias=bias, centred=norm.centred, epsilon=norm.epsilon)

    def _add_normalisation(self, step: Normalise) -> None:
        buffers = zip(("target", "source", "stream"), self._buffers((*step.outputs, *step.inputs)), strict=False)
        arguments = record(projection.NORMALISATION, norm=self._norm(step.norm), **dict(buffers))
        self._add_stage(projection.normalise_rows, arguments, 1, _SMALL_ROWS)

    def _matrix(self, linear: Linear, target: Array) -> Array:
        type_name, rows = stored_rows(linear.weight, self._model.store)
        shape = padded(len(rows), PANEL) // PANEL, panel_bytes(type_name, linear.weight.shape[1])
        panels = self._weights.zeros(shape, np.uint8)
        pack(type_name, rows, panels)
        return record(
            projection.MATRIX,
            product=product_kernel(type_name).address,
            weights=panels.ctypes.data,
            panels=shape[0],
            panel_bytes=shape[1],
            bias=self._vector(linear.bias),
            quantised=type_name in BLOCK_LAYOUTS,
            target=target,
            cap=linear.cap or 0,
        )

    def _add_projection(self, step: Project, inputs: list[Array], outputs: list[Array]) -> None:
        gated = len(step.linears) > len(outputs)
        matrices = np.array(list(map(self._matrix, step.linears, outputs * (1 + gated))))
        columns, slots = step.linears[0].weight.shape[1], max(self._settings.rows, self._threads)
        slope, cubic = ACTIVATIONS[step.activation] if step.activation else (0, 0)
        arguments = record(
            projection.PROJECTION,
            columns=columns,
            matrices=self.memory.place(matrices, projection.MATRIX),
            quantises=matrices["quantised"].any(),
            gated=gated,
            source=inputs[0],
            norm=self._norm(step.norm),
            normal=self._shared("normal", slots, 4 * columns),
            quantised=self._shared("quantised", slots, columns // GROUP * QUANTISED_BYTES),
            stream=inputs[1] if inputs[1:] else None,
            scratch=self._shared("products", self._threads, 4 * PANEL * _PRODUCT_ROWS),
            slope=slope,
            cubic=cubic,
        )
        if step.norm or arguments["quantises"]:
            self._add_stage(projection.prepare, arguments, 1, _SMALL_ROWS, fewest_rows=2)
        self._add_stage(projection.project, arguments, matrices["panels"][: len(outputs)].sum(), _PRODUCT_ROWS)

    def _add_experts(self, step: Route) -> None:
        def rows(purpose: str, width: int) -> Array:
            return self._shared(purpose, self._settings.rows, 4 * padded(width, PANEL))[:, :width]

        experts = self.experts[step.outputs[0]] = []
        for gated, down in step.experts:
            (width, inner), first = down.linears[0].weight.shape, len(self.stages)
            source, active, result = rows("chosen", width), rows("active", inner), rows("expert", width)
            self._add_projection(gated, [source], [active])
            self._add_projection(down, [active], [result])
            experts.append(ExpertStages(range(first, len(self.stages)), source, result))

    def _heads(self, heads: Heads, source: str) -> Array:
        turning: dict[str, Any] = {}
        if rope := heads.rope:
            if rope not in self._tables:
                tables = rope_tables(rope, self._model.store, self._settings.context)
                table = self._cache_memory.zeros((len(tables) * tables.shape[1], rope.rotated))
                table[:] = tables.reshape(table.shape)
                self._tables[rope] = {
                    "pairs": rope.rotated // 2,
                    "adjacent": rope.pairing == "adjacent",
                    "table": table,
                    "short_length": rope.short_length,
                    "long_rows": (len(tables) - 1) * tables.shape[1],
                }
            turning = self._tables[rope]
        return record(attention.HEADS, source=self.buffers[source], norm=self._norm(heads.norm), **turning)

    def _add_attention(self, step: Attend) -> None:
        size, kv_heads, positions = step.head_size, step.keys.count, padded(self._settings.context, PANEL)
        caches = self.caches[step.outputs[0]] = Caches(
            self._cache_memory.zeros((kv_heads, positions // PANEL, size, PANEL), self._cache_type),
            self._cache_memory.zeros((kv_heads, padded(size, PANEL) // PANEL, positions, PANEL), self._cache_type),
        )
        group, scratch_rows = step.queries.count // kv_heads, self._threads * (attention.TILE + 1)
        # A group of query heads is divided only if threads would otherwise stand idle.
        divisors = [count for count in range(1, group + 1) if group % count == 0]
        splits = next((count for count in divisors if count * kv_heads >= self._threads), group)
        arguments = record(
            attention.ATTENTION,
            head_size=size,
            group=group,
            heads_per_part=group // splits,
            window=min(step.window or positions, positions),
            product=product_kernel(self._cache_type).address,
            item_bytes=caches.keys.itemsize,
            positions=positions,
            queries=self._heads(step.queries, step.inputs[0]),
            keys=self._heads(step.keys, step.inputs[1]),
            values=self.buffers[step.inputs[2]],
            key_cache=caches.keys,
            value_cache=caches.values,
            target=self.buffers[step.outputs[0]],
            heads=self._shared("heads", scratch_rows, 4 * padded(size, PANEL)),
            scores=self._shared("scores", scratch_rows, 4 * positions),
            scale=step.scale,
            cap=(step.cap or 0) / step.scale,
        )
        self._add_stage(attention.append, arguments, kv_heads, PANEL)
        self._add_stage(attention.attend, arguments, kv_heads * splits, _SMALL_ROWS)
