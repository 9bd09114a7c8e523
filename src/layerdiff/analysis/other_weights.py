"""Recognises an engine that ran other weights than the model's, which is wrong input and not a fault."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from layerdiff.analysis.causes.case import Case
from layerdiff.analysis.causes.trial import row_squares
from layerdiff.errors import InputError
from layerdiff.faults.edits import view
from layerdiff.graph.operations import Embed, Linear, Norm
from layerdiff.numerics.formats import Array, BlockFormat

_QUANTISATION_ERRORS = (0.002, 0.4)  # from 8 bits to 2
_NEARLY_ALL = 0.75


class OtherWeights(InputError):
    """The engine ran another quantisation of the model."""


def refuse_other_weights(case: Case) -> None:
    """Called for a node that no fault explains."""
    graph, results, observation = case.model, case.results, case.replay.observed[case.target]
    downstream = set(case.replay.affected((name for name in results if results[name].fails), from_before=True))
    first = case.target == next(iter(results)) and case.target != "logits" and case.failure.error > 0.7
    # Nobody cuts rows at so many columns, so this is the width of another model.
    if first and (32 if case.target == "embed" else 128) < observation.columns < observation.node.width:
        raise InputError(
            f"The trace is of another model than --model: {observation.label} is {observation.columns} wide, not "
            f"{observation.node.width}, and its values are unrelated. Pass the model that the engine ran."
        )

    def failing(kind: type) -> list[bool]:
        changed = (node.name for node in graph if isinstance(node.operation, kind))
        return [results[name].fails for name in case.replay.frontier(changed) if name not in downstream]

    products = failing(Linear)
    if not products or np.mean(products) < _NEARLY_ALL:
        return
    stored = {
        case.replay.store.tensors[node.operation.weight.name].block > 1
        for node in graph
        if isinstance(node.operation, Linear)
    }
    model = "another file than" if True in stored else "quantised weights, not those of"
    quantised = f"The engine ran {model} --model: {{}}. Pass the file that the engine loaded as --model."
    if name := _reproduced_by_quantising(case):
        raise OtherWeights(quantised.format(f"rounding the weights to {name} reproduces its numbers"))

    def pinned(kind: type) -> list[str]:
        return [
            name for name in results if isinstance(graph[name].operation, kind) and len(case.replay.region(name)) == 1
        ]

    direct, norms = pinned(Linear), [results[name].fails for name in pinned(Norm)]
    embed = results.get("embed")
    other_table = case.target == "embed" and embed is not None and embed.bad_rows.all()
    if not other_table and (case.target not in direct or len({graph[name].role for name in direct}) < 3):
        return
    sample = [results[name] for name in [*direct, case.target] if results[name].fails]
    errors = np.median([each.error for each in sample])
    even = np.mean([each.bad_rows.mean() > 0.9 and each.bad_channels.mean() > 0.5 for each in sample]) > _NEARLY_ALL
    norms_differ = bool(norms) and np.mean(norms) > 0.5
    if (
        even
        and not norms_differ
        and _QUANTISATION_ERRORS[0] < errors < _QUANTISATION_ERRORS[1] / (1 + (True in stored))
    ):
        raise OtherWeights(
            quantised.format(f"nearly every product is off by about {errors:.1%}, evenly, as quantisation makes it")
        )
    if other_table and even and (norms_differ or (not norms and True not in stored)):
        raise InputError(
            "The trace is of another model than --model: its embedding is not this model's for any token, and nearly "
            "every operation with a weight differs. Pass the model that the engine ran."
        )


def _quantisers() -> Iterator[tuple[str, Callable[[Array], Array]]]:
    import gguf

    def through_gguf(kind: gguf.GGMLQuantizationType, values: Array) -> Array:
        return (
            values
            if values.shape[-1] % 32
            else gguf.dequantize(gguf.quantize(np.ascontiguousarray(values), kind), kind)
        )

    yield "Q8_0", BlockFormat("Q8_0", 32, 127).round
    yield "8 bits with a scale for each row", BlockFormat("int8", 1 << 30, 127).round
    for name in ("Q4_0", "Q5_0", "Q4_1", "Q5_1"):
        yield name, partial(through_gguf, gguf.GGMLQuantizationType[name])


def _reproduced_by_quantising(case: Case) -> str | None:
    if not _QUANTISATION_ERRORS[0] < case.failure.error < 1:
        return None
    trial = case.screen(0)
    before = row_squares(trial.errors([()])).mean()
    for name, quantise in _quantisers():
        changes = {}
        for node in (case.replay.graph[each] for each in case.focus):
            edit = view("table" if isinstance(node.operation.core, Embed) else "weight", quantise)
            if isinstance(node.operation.core, Linear | Embed) and (changed := edit(node)):
                changes[node.name] = changed
        # Files keep some tensors in another type, so the match need not be complete.
        if changes and row_squares(trial.whiten(trial.outputs([changes]))).mean() < before / 2:
            return name
    return None
