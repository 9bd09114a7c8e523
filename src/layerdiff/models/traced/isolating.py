"""Works out how to run one step by itself, and tests that on the second run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from layerdiff.models.traced import Checkpoint
from layerdiff.models.traced.cutting import Cutter
from layerdiff.models.traced.loading import quietly
from layerdiff.models.traced.network import Call
from layerdiff.models.traced.own_code import OwnCode, StandIn, Stretch
from layerdiff.models.traced.recognising import SAME, worst_row
from layerdiff.models.traced.steps import PRODUCTS, Step
from layerdiff.models.traced.tape import Tape
from layerdiff.numerics.formats import Array


def find_stand_ins(tapes: tuple[Tape, Tape], lengths: tuple[int, int]) -> dict[Call, StandIn]:
    """For the modules whose outputs have sizes that are fixed, or in proportion to the number of tokens."""

    def maker(first: Any, second: Any) -> StandIn | None:
        if first is None:
            return lambda count: None
        if not isinstance(first, tuple) or not isinstance(second, tuple) or len(first[0]) != len(second[0]):
            return None
        sizes = list(zip(first[0], second[0], strict=True))
        if any(one != other and one * lengths[1] != other * lengths[0] for one, other in sizes):
            return None
        # Attention weights are large, and nothing reads them.
        square = sum(one != other for one, other in sizes) > 1

        def zeros(count: int) -> Tensor:
            shape = [one if one == other else one * count // lengths[0] for one, other in sizes]
            return torch.zeros((), dtype=first[1]).expand(shape) if square else torch.zeros(shape, dtype=first[1])

        return zeros

    def whole(makers: list[Any], structure: Any) -> StandIn:
        return lambda count: tree_unflatten([make(count) for make in makers], structure)

    result = {}
    for call, (leaves, structure) in tapes[0].outputs.items():
        others, other_structure = tapes[1].outputs.get(call, ([], None))
        if structure == other_structure and all(makers := [maker(*pair) for pair in zip(leaves, others, strict=True)]):
            result[call] = whole(makers, structure)
    return result


def own_code_for(
    checkpoint: Checkpoint, cutter: Cutter, stand_ins: Mapping[Call, StandIn], tokens: Array, step: Step
) -> OwnCode:
    """`tokens` are those of the second run."""
    network, target = cutter.network, step.sites[0]
    pins, inputs = {}, dict[int, Array]()
    for site in step.flow.sites:
        pins[site] = [(step.inputs.index(part), columns) for part, columns in cutter.step_at[site].pieces]
        inputs |= {index: site.second_values[:, slice(None) if each is None else each] for index, each in pins[site]}
    values = [inputs[index] for index in range(len(step.inputs))]
    inside = {target.call} if target.side != "input" else set()
    inside |= step.flow.calls | {site.call if site.side == "product" else site.call[:-1] for site in pins}
    running = frozenset(call[:length] for call in inside for length in range(1, len(call) + 1))
    stretch = Stretch(network, stand_ins, pins, target, running)

    def reproduces(stretch: Stretch, rows: slice) -> bool:
        try:
            with quietly():
                result = stretch.run(tokens[rows], [each[rows] for each in values])
        except Exception:  # the model's code need not cope with zeros from the modules that are left out
            return False
        return worst_row(result, target.second_values[rows]) < SAME

    if not reproduces(stretch, np.s_[:]):
        # Modules can hand each other values in ways that the tape does not see.
        stretch = replace(stretch, stand_ins={})
        if not reproduces(stretch, np.s_[:]):
            raise checkpoint.refusal(f"{target.label} does not follow from the outputs of the modules before it")
    by_row = not step.flow.cores and reproduces(stretch, np.s_[::-1])
    paths = [path for path in network.shelf.weights if path in step.flow.parameters]
    module = (target.call[:-1] if target.side == "input" else target.call)[-1][0]
    return OwnCode(
        parameters={path.removeprefix(f"{module}."): network.shelf.weights[path] for path in paths},
        spans=() if by_row else tuple(range(len(step.inputs))),
        activations=tuple(name for name in ("silu", "gelu", "relu", "sigmoid") if name in step.flow.operations),
        swap=None,
        score_factor=1.0 if step.flow.cores else None,
        module=module,
        stretch=stretch,
        by_row=by_row,
        recurrent=not by_row and not step.flow.cores and bool(step.flow.operations & PRODUCTS),
        expanded=next((step.inputs.index(each) for each in _expanded(step, cutter) if each in step.inputs), None),
    )


def _expanded(step: Step, cutter: Cutter) -> Iterator[Step]:
    """The inputs that give an attention both its keys and its values, but not its queries."""
    for core in step.flow.cores:
        queries, keys, values = ({cutter.step_at[site] for site in flow.sites} for flow in core.flows)
        yield from (keys & values) - queries
