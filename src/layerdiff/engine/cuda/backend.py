"""Runs a model's steps on an NVIDIA GPU."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from layerdiff.engine.backend import Backend, Observer, Settings
from layerdiff.engine.cuda.functions import ACTIVATIONS
from layerdiff.engine.cuda.launching import Graphs, within_memory
from layerdiff.engine.cuda.program import Call, Program
from layerdiff.engine.cuda.sampling import CardSampler
from layerdiff.engine.lowering import Abilities, lower
from layerdiff.engine.plain import PlainPath
from layerdiff.engine.sampler import Choice, Sampler
from layerdiff.engine.steps import Attend, Plain, Route, Step, wanted_rows_from
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array, format_named
from layerdiff.numerics.precision import Point, Precision
from layerdiff.numerics.sampling import Filters

_NARROW_POINTS: tuple[Point, ...] = ("operand", "weight", "query", "cache", "probability")
_CALLS_AHEAD = 2  # of the token that the host waits for, so that the card never does
_LEAST_REACH = 128
_ADVICE = "Free some, lower --context, or use a smaller or a quantised model."


def lower_for_card(model: Model) -> list[Step]:
    """Weights of a type that has no kernel are widened when they are loaded."""
    types = {tensor.type for tensor in model.store.tensors.values()}
    return lower(model, Abilities(types, ACTIVATIONS, experts=True, embedding=True))


class CudaBackend(Backend):
    def __init__(self, model: Model, settings: Settings, device: torch.device) -> None:
        super().__init__(settings)
        self._vocabulary, self._device = model.vocabulary, device
        self._steps = lower_for_card(model)
        before = torch.cuda.memory_allocated()
        with within_memory(_ADVICE):
            self._program = Program(model, self._steps, settings.context, device)
            self._sampler = CardSampler(model.vocabulary, settings.context, device)
            # The tokens of a call, and last their first position.
            self._input = torch.zeros(settings.rows + 1, dtype=torch.int32, device=device)
        self.device_bytes = torch.cuda.memory_allocated() - before
        self.precision = Precision(points=dict.fromkeys(_NARROW_POINTS, format_named(self._program.operand_name)))
        self._plain = PlainPath(model, settings.context)
        self._last_reader = {name: step for step in self._steps for name in step.inputs}
        self._tail = wanted_rows_from(self._steps)
        self._unaided = not any(isinstance(step, Plain | Route) for step in self._steps)
        """Whether a call needs nothing from the host."""
        self._graphs = Graphs() if self._unaided and device.type == "cuda" else None

    def forward(self, start: int, tokens: Sequence[int], outputs: int, observer: Observer | None = None) -> Array:
        self._send(start, tokens, outputs)
        count, written = len(tokens), list[tuple[str, Tensor]]()
        with within_memory(_ADVICE):
            work = partial(self._run, start, count, outputs, written if observer else None)
            # Many rows of logits would stay allocated with their graph.
            logits = work() if observer or outputs > 1 else self._replay(start, count, outputs, work)
        if observer:
            for name, values in written:
                observer(name, _to_host(values))
        return _to_host(logits) if outputs else np.zeros((0, self._vocabulary), np.float32)

    def decode(self, start: int, tokens: Sequence[int], sampler: Sampler) -> Iterator[Choice]:
        if sampler.logprobs is not None or not self._unaided:
            yield from super().decode(start, tokens, sampler)
            return
        self._send(start, tokens, 1)
        self._sampler.begin(sampler)
        queued: deque[torch.Event] = deque()
        count, first = len(tokens), start + len(tokens)
        for position in range(first, self.settings.context + 1):
            # The first token is not held up by the calls after it.
            while start + count <= min(position + _CALLS_AHEAD * (position > first), self.settings.context):
                with within_memory(_ADVICE):
                    self._replay(start, count, sampler.filters, partial(self._step, start, count, sampler.filters))
                if self._graphs:
                    queued.append(torch.cuda.current_stream().record_event())
                start, count = start + count, 1
            if queued:
                queued.popleft().synchronize()
            yield Choice(self._sampler.token_at(position))

    def _send(self, start: int, tokens: Sequence[int], outputs: int) -> None:
        self.settings.check_call(start, len(tokens), outputs)
        if not self._unaided:
            self._plain.begin_call(start, tokens)
        numbers = np.zeros(len(self._input), np.int32)
        numbers[: len(tokens)], numbers[-1] = tokens, start
        self._input.copy_(torch.from_numpy(numbers))

    def _replay(self, start: int, count: int, purpose: Hashable, work: Callable[[], Any]) -> Any:
        key = count, _reach(start) if count == 1 else 0, purpose
        return self._graphs.run(key, work) if self._graphs else work()

    def _step(self, start: int, count: int, filters: Filters) -> None:
        self._sampler.advance(self._run(start, count, 1, None)[0], filters, self._input[:count], self._input[-1:])

    def _run(self, start: int, count: int, outputs: int, written: list[tuple[str, Tensor]] | None) -> Tensor:
        """Launch one call, and give its logits. No kernel writes a value again, so `written` needs no copies."""
        call, values = Call(self._input[:count], self._input[-1:], _reach(start)), dict[str, Tensor]()
        for index, (step, launch) in enumerate(zip(self._steps, self._program.launches, strict=True)):
            rows = outputs if index >= self._tail else count
            if not rows:
                return self._input[:0]
            inputs = [values[name][-rows:] for name in step.inputs]
            results = launch(call, *inputs) if launch else [self._on_host(step, inputs, rows)]
            values.update(zip(step.outputs, results, strict=True))
            if written is not None:
                if isinstance(step, Attend):
                    layout = self._program.attentions[step.outputs[0]].layout
                    caches = layout.key_cache[start : start + count], layout.value_cache[start : start + count]
                    written += zip(step.caches, caches, strict=True)
                written += zip(step.outputs, results, strict=True)
            for name in step.inputs:
                if self._last_reader[name] is step:
                    values.pop(name, None)
        return values["logits"][len(values["logits"]) - outputs :]

    def _on_host(self, step: Step, inputs: Sequence[Tensor], rows: int) -> Tensor:
        assert isinstance(step, Plain)
        result = self._plain.compute(step.node, list(map(_to_host, inputs)), rows)
        return torch.from_numpy(np.ascontiguousarray(result)).to(self._device)


def _reach(start: int) -> int:
    """Rounded up, so that few graphs serve all positions."""
    return int(triton.next_power_of_2(max(start, _LEAST_REACH)))


def _to_host(values: Tensor) -> Array:
    return values.cpu().float().numpy()
