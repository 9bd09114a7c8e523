"""Runs a model's steps on the CPU."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from layerdiff.capturing.options import usable_cores
from layerdiff.engine.backend import Backend, Observer, Settings
from layerdiff.engine.cpu.functions import ACTIVATIONS
from layerdiff.engine.cpu.layouts import WEIGHT_TYPES
from layerdiff.engine.cpu.program import Program
from layerdiff.engine.cpu.target import HAS_HALF
from layerdiff.engine.cpu.team import Team
from layerdiff.engine.lowering import Abilities, lower
from layerdiff.engine.plain import PlainPath
from layerdiff.engine.steps import Attend, Plain, Route, Step, wanted_rows_from
from layerdiff.models.model import Model
from layerdiff.numerics.formats import FLOAT16, Array
from layerdiff.numerics.precision import Precision

ABILITIES = Abilities(WEIGHT_TYPES, ACTIVATIONS, experts=True)
_MOST_DEFAULT_THREADS = 16  # memory is saturated by then


class CpuBackend(Backend):
    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(settings)
        self._graph = model.graph
        self._steps = lower(model, ABILITIES)
        quantised = any(tensor.block > 1 for tensor in model.store.tensors.values())
        # Beside 8-bit activations a float16 cache costs no accuracy. Other models stay in float32 throughout.
        narrow = quantised and HAS_HALF
        self.precision = Precision(points={"cache": FLOAT16} if narrow else {}, quantised_operands=quantised)
        threads = settings.threads or min(usable_cores(), _MOST_DEFAULT_THREADS)
        self._program = Program(model, self._steps, settings, threads, "float16" if narrow else "float32")
        self._team = Team(self._program.stages, threads, self._program.memory)
        self._plain = PlainPath(model, settings.context)
        self._plain_values: dict[str, Array] = {}
        self._last_reader = {name: step for step in self._steps for name in step.inputs}
        self._tail = wanted_rows_from(self._steps)
        alone = [index for index, step in enumerate(self._steps) if isinstance(step, Plain | Route)]
        self._breaks = sorted({0, self._tail, len(self._steps), *alone, *(index + 1 for index in alone)})

    def forward(self, start: int, tokens: Sequence[int], outputs: int, observer: Observer | None = None) -> Array:
        count = len(tokens)
        self.settings.check_call(start, count, outputs)
        self._plain.begin_call(start, tokens)
        self._plain_values.clear()
        breaks = range(len(self._steps) + 1) if observer else self._breaks
        for first, stop in pairwise(breaks):
            rows = range(count - outputs if first >= self._tail else 0, count)
            step = self._steps[first]
            if not rows:
                return np.zeros((0, self._graph["logits"].width), np.float32)
            if isinstance(step, Plain):
                self._run_plain(step, rows)
            elif isinstance(step, Route):
                self._run_experts(step, rows)
            else:
                self._team.run(
                    range(self._program.starts[first], self._program.starts[stop]), start, rows[0], len(rows)
                )
            if observer:
                self._report(step, start, rows, observer)
        return self._read("logits", range(count - outputs, count))

    def _read(self, name: str, rows: range) -> Array:
        """The last rows of the call."""
        if name in self._plain_values:
            values = self._plain_values[name]
            return values[len(values) - len(rows) :]
        return self._program.buffers[name][rows.start : rows.stop, : self._graph[name].width]

    def _run_plain(self, step: Plain, rows: range) -> None:
        node = step.node
        values = self._plain.compute(node, [self._read(name, rows) for name in node.inputs], len(rows))
        for name in node.inputs:
            if self._last_reader[name] is step:
                self._plain_values.pop(name, None)
        if node.name in self._program.buffers:
            self._read(node.name, rows)[:] = values
        else:
            self._plain_values[node.name] = values

    def _run_experts(self, step: Route, rows: range) -> None:
        source, weights, total = (self._read(name, rows) for name in (*step.inputs, *step.outputs))
        total[:] = 0
        for index in np.flatnonzero(weights.any(axis=0)):
            expert, chosen = self._program.experts[step.outputs[0]][index], np.flatnonzero(weights[:, index])
            expert.source[: len(chosen)] = source[chosen]
            self._team.run(expert.stages, 0, 0, len(chosen))
            with np.errstate(all="ignore"):  # a fault may overflow
                total[chosen] += expert.result[: len(chosen)] * weights[chosen, index, None]

    def _report(self, step: Step, start: int, rows: range, observer: Observer) -> None:
        if isinstance(step, Attend):
            cached = self._program.caches[step.outputs[0]].read(range(start + rows.start, start + rows.stop))
            for name, values in zip(step.caches, cached, strict=True):
                observer(name, values)
        for name in step.outputs:
            observer(name, self._read(name, rows))
