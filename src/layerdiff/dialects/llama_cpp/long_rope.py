"""llama.cpp chooses LongRoPE's factors once, by the size of its context and not by the length of the input."""

from dataclasses import replace

import numpy as np

from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.plan import Changes
from layerdiff.graph.rope import Rope
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.trace.trace import Named, Trace

_WITNESS = "layers.0.q_rope"


def long_context(trace: Trace, records: Named, model: Model) -> Changes:
    """The changes that use the long factors throughout, if this run did."""
    changes = {
        node.name: replace(node, operation=replace(rope, divisors=rope.long_divisors, long_divisors=None))
        for node in model.graph
        if isinstance(rope := node.operation, Rope) and rope.long_divisors
    }
    witness = next((record for name, record in records if name == _WITNESS), None)
    if not changes or witness is None:
        return changes  # the default context is the whole trained length
    sources = str(witness.attributes.get("sources"))
    if "rope_factors" in sources:
        return changes if "rope_factors_long" in sources else {}
    # Printed text names only two sources, so there the values decide.
    run, rows = Run.from_calls(trace.calls), witness.positions
    if not rows or max(rows) >= len(run):
        return changes
    model.check_input(run)
    ((_, both),) = Evaluator(model.graph, model.store, run).variants({_WITNESS: np.array(rows)}, [{}, changes])
    short, long = np.linalg.norm(both[..., : witness.shape[-1]] - witness.load(), axis=(1, 2))
    return changes if long <= short else {}
