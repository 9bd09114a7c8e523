"""Cuts a recorded forward call at the modules' boundaries, into steps that know what they read."""

import math
from collections import Counter
from dataclasses import replace
from typing import Literal

import numpy as np
from torch.nn import ModuleList

from layerdiff.models.traced import Layout
from layerdiff.models.traced.network import Call, Network, has_boundaries
from layerdiff.models.traced.steps import COPIES, PRODUCTS, Core, Flow, Site, Step
from layerdiff.models.traced.tape import TOKENS, Computed, Crossed, Tape

_NARROWEST = 4  # the noise of a row cannot be pooled from fewer values


class Cutter:
    """Two runs of different lengths show which axis of a tensor holds the tokens."""

    def __init__(self, network: Network, tapes: tuple[Tape, Tape], lengths: tuple[int, int]) -> None:
        self.network, self.lengths = network, lengths
        self.steps: list[Step] = []
        self.step_at: dict[Site, Step] = {}
        self.layers: list[Call] = []
        self.turns: Counter[str] = Counter()
        """How often each module ran."""
        self._tape = tapes[0]
        self._second = {(each.call, each.side): each for each in tapes[1].events if isinstance(each, Crossed)}
        self._flows = {TOKENS: Flow(tokens=True)} | {each: Flow(buffers=frozenset({each})) for each in tapes[0].buffers}
        self._core: Core | None = None
        self._entered: dict[Call, int | None] = {}

    def cut(self) -> list[Step]:
        events = self._tape.events
        made_by = {memory: each for each in events if isinstance(each, Computed) for memory in each.writes}
        routers = {
            id(maker): each
            for each in events
            if isinstance(each, Crossed)
            and len(each.leaving) > 1
            and (maker := made_by.get(each.memory or -1))
            and maker.name in PRODUCTS
            and maker.call == each.call
        }
        for event in events:
            if isinstance(event, Computed):
                self._compute(event)
                if id(event) in routers:
                    self._mark(routers[id(event)], "product")
            elif event.side == "input":
                self._enter(event)
            else:
                for memory in event.leaving:
                    self._flows[memory] = self._flow(memory) | Flow(calls=frozenset({event.call}))
                # The order of a router's weights means nothing, and an input that is handed back was not made here.
                handed_back = event.memory == self._entered[event.call] and not self._flow(event.memory).operations
                if not (event.with_choices or handed_back or any(event is each for each in routers.values())):
                    self._mark(event, "output")
        return self.steps

    def _flow(self, memory: int | None) -> Flow:
        return self._flows.get(-1 if memory is None else memory, Flow())

    def _enter(self, event: Crossed) -> None:
        path = event.call[-1][0]
        self.turns[path] += 1
        self._entered[event.call] = event.memory
        in_list = isinstance(self.network.modules[path.rpartition(".")[0]], ModuleList)
        is_layer = in_list and next(self.network.modules[path].children(), None) is not None
        # What enters a layer was made before it.
        self._mark(event, "input")
        if is_layer and self._layer_of(event.call) is None and self._flow(event.memory).varies:
            self.layers.append(event.call)

    def _layer_of(self, call: Call) -> int | None:
        inside = self.layers and call[: len(self.layers[-1])] == self.layers[-1]
        return len(self.layers) - 1 if inside else None

    def _compute(self, event: Computed) -> None:
        sources = [self._flow(memory) for memory in event.reads]
        flow = Flow(calls=frozenset({event.call}), parameters=frozenset(event.parameters))
        for each in sources:
            flow |= each
        if flow.varies:
            flow |= Flow(operations=frozenset({event.name}), constants=frozenset(event.constants))
            flow |= self._attention(event, sources)
        self._flows |= dict.fromkeys(event.writes, flow)

    def _attention(self, event: Computed, sources: list[Flow]) -> Flow:
        """Follows a product that gives `[tokens, tokens]`, its softmax, and the product with the values."""
        count, core = self.lengths[0], self._core
        if not event.operands:
            return Flow()
        first, last = event.operands[0], event.operands[-1]
        if event.name == "softmax":
            if core and core.scores is None and first.shape[-2:] in ((count, count), (count, count + 1)):
                core.scores = first.reshape(-1, *first.shape[-2:])
        elif core and core.scores is not None and first.shape[1:] == (count, count):
            core.operands.append(last)
            core.flows.append(sources[-1])
            self._core = None
            return Flow(cores=frozenset({core}))
        elif first.shape[1] == last.shape[2] == count and len(event.operands) == 2:
            self._core = Core([first, last.swapaxes(1, 2)], sources[-2:])
        return Flow()

    def _mark(self, event: Crossed, side: Literal["input", "output", "product"]) -> None:
        path, flow, second = event.call[-1][0], self._flow(event.memory), self._second.get((event.call, event.side))
        if event.memory is None or event.values is None or second is None or second.values is None:
            return
        layout = self._layout(event.values.shape, second.values.shape)
        if layout is None or not flow.varies or not has_boundaries(path, self.network.modules[path]):
            return
        site = Site(event.call, side, layout, self.turns[path] - 1, layout.as_rows(second.values))
        values = layout.as_rows(event.values)
        inputs = sorted({self.step_at[each] for each in flow.sites}, key=self.steps.index)
        # A product with a mask of ones is a copy, since no token is padding.
        copied = len(inputs) == 1 and not flow.parameters and flow.operations <= COPIES | {"mul"}
        if copied and np.array_equal(values, inputs[0].values):
            step = inputs[0]
        else:
            step = Step(values, self._layer_of(event.call), inputs, replace(flow, calls=flow.calls | {event.call[:-1]}))
            self.steps.append(step)
        step.sites.append(site)
        self.step_at[site] = step
        self._flows[event.memory] = Flow(sites=frozenset({site}))

    def _layout(self, first: tuple[int, ...], second: tuple[int, ...]) -> Layout | None:
        if len(first) != len(second) or 0 in first:
            return None
        axes = [axis for axis, sizes in enumerate(zip(first, second, strict=True)) if sizes[0] != sizes[1]]
        if len(axes) != 1 or (first[axes[0]], second[axes[0]]) != self.lengths:
            return None
        if math.prod(first) < _NARROWEST * self.lengths[0]:
            return None
        return Layout((*first[: axes[0]], 1, *first[axes[0] + 1 :]), axes[0])
