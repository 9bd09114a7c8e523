"""Checks a trace whatever it holds: one sequence or a batch, from one rank or from several."""

from dataclasses import replace
from functools import partial
from typing import Any

from layerdiff.analysis.batches.batch import Batch
from layerdiff.analysis.batches.layout import input_kind
from layerdiff.analysis.binding import read_run
from layerdiff.analysis.check import Examination, examine
from layerdiff.analysis.ranks.agreement import examine_ranks
from layerdiff.analysis.ranks.joining import Ranks, refuse_lone_rank
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.trace.node_names import INPUT_NAMES
from layerdiff.trace.ranks import by_rank, first_rank
from layerdiff.trace.trace import Trace


def own_run(trace: Trace, model: Model, asked: Run | None) -> Run | None:
    """The tokens that the trace holds: of a batch, those most like what the user `asked` for."""
    batch = Batch.of(trace, model)
    return batch.nearest_run(asked) if batch else read_run(first_rank(trace), model)


def examine_dump(trace: Trace, model: Model, *, run: Run | None, budget: float | None, **options: Any) -> Examination:
    """The options are those of `examine`."""

    def one_sequence(sequence: Trace, fallback: Run | None, seconds: float | None) -> Examination:
        def whole(joined: Trace, known: Run | None, **of_ranks: Any) -> Examination:
            return examine(joined, model, run=known, budget=seconds, **options, **of_ranks)

        if len(by_rank(sequence)) == 1:
            refuse_lone_rank(sequence, model)
            return whole(sequence, fallback)
        ranks = Ranks(sequence, model, fallback)
        declared = options.get("precision") or sequence.metadata.get("precision")
        return examine_ranks(ranks, partial(whole, known=ranks.run), declared)

    batch = Batch.of(trace, model)
    if batch:
        return batch.examine(one_sequence, budget)
    # A mask with no padding in it, and the like, has nothing more to say.
    records = [record for record in trace.records if input_kind(record) in (None, *INPUT_NAMES)]
    return one_sequence(replace(trace, records=records), run, budget)
