"""Which tokens a record's rows may belong to."""

import numpy as np

from layerdiff.graph.run import Run
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Record


def row_choices(record: Record, index: int, count: int, run: Run) -> list[Array]:
    """For the record at `index` among `count` of one name, the most likely first. None fit if it is outside the run."""
    if record.positions is not None:
        return [np.array(record.positions, np.intp)] if all(0 <= each < len(run) for each in record.positions) else []
    call = index if record.call is None and count > 1 else record.call
    if call is None:
        return [run.positions, run.last_rows, run.last_rows[-1:]]
    return [run.call_rows[call], run.call_rows[call][-1:]] if 0 <= call < len(run.call_rows) else []
