"""A second run of the engine, without capture, of which a trace holds the logits."""

from dataclasses import replace

import numpy as np

from layerdiff.trace.trace import Trace

UNCAPTURED_LOGITS = "logits without capture"
_CAPTURED_LOGITS = ("logits", "result_output")


def uncaptured_run(trace: Trace) -> Trace | None:
    """The run without capture as a trace of its own, if its logits are not those of the captured run.

    They cannot be judged on the captured tensors: a fused kernel rounds in another way, and that grows with depth.
    """
    return replace(trace, metadata={**trace.metadata, "run": UNCAPTURED_LOGITS}) if _runs_differ(trace) else None


def is_uncaptured(trace: Trace) -> bool:
    return trace.metadata.get("run") == UNCAPTURED_LOGITS


def notes_on_uncaptured(trace: Trace) -> list[str]:
    if (differ := _runs_differ(trace)) is None:
        return []
    return [f"A second run without capture gave {'other logits' if differ else 'the same logits, bit for bit'}."]


def _runs_differ(trace: Trace) -> bool | None:
    """Whether the runs with and without capture gave other logits. None where the trace does not hold both."""
    captured = {record.call: record for record in trace.records if record.name in _CAPTURED_LOGITS}
    uncaptured = [record for record in trace.records if record.name == UNCAPTURED_LOGITS]
    if not uncaptured:
        return None
    return not all(
        record.call in captured and np.array_equal(captured[record.call].load(), record.load(), equal_nan=True)
        for record in uncaptured
    )
