"""Biases that are missing or wrong."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from layerdiff.faults.definition import Family, Site, Variant, fault
from layerdiff.faults.edits import after, view
from layerdiff.faults.sources import other_tensors
from layerdiff.graph.operations import Linear, Norm

_NEEDS = "the operation's own bias, added once"


@fault(
    "bias.missing",
    (Linear, Norm),
    does="The bias is not added",
    needs=_NEEDS,
    fix="load the bias tensors, and pass them to the kernel",
)
def _missing(site: Site[Linear | Norm]) -> Iterator[Variant]:
    if site.operation.bias:
        yield Variant(view("bias", np.zeros_like))


@fault(
    "bias.multiple",
    (Linear, Norm),
    does="The bias is added the wrong number of times",
    needs=_NEEDS,
    fix="add the bias in one place only; with tensor parallelism, on one rank",
)
def _multiple(site: Site[Linear | Norm]) -> Iterator[Variant | Family]:
    if site.operation.bias:
        yield Family("times", lambda value: view("bias", partial(np.multiply, np.float32(value))), (2,), 1.0)
        yield Variant(view("bias", np.negative), "it is subtracted", {"times": -1}, rare=True)


@fault(
    "bias.source",
    (Linear, Norm),
    does="The bias comes from another tensor",
    needs=_NEEDS,
    fix="check the names and offsets by which biases are loaded",
)
def _source(site: Site[Linear | Norm]) -> Iterator[Variant]:
    yield from other_tensors(site, "bias")


@fault(
    "bias.other",
    (Linear, Norm),
    does="The result is off by the same vector for every token",
    needs=_NEEDS,
    fix="compare the loaded bias with the file's, and check that the output buffer starts at zero",
)
def _other(site: Site[Linear | Norm]) -> Iterator[Variant]:
    evidence = site.own
    if evidence and evidence.wrong.sum() >= 4 and len(np.unique(site.run.tokens[evidence.rows[evidence.wrong]])) >= 4:
        rows = evidence.fitting
        weights = (evidence.spread[rows].min(axis=0) / evidence.spread[rows]) ** 2
        offset = ((evidence.observed - evidence.expected)[rows] * weights).sum(axis=0) / weights.sum(axis=0)
        edit = after(partial(np.add, offset))
        yield Variant(
            lambda node: edit(node) if node.width == len(offset) else None,
            f"from {offset.min():.3g} to {offset.max():.3g}",
            solved=True,
        )
