"""What can be said where an engine left too little to replay."""

from pathlib import Path

from layerdiff.capturing.command import Outcome
from layerdiff.errors import InputError
from layerdiff.finding import Report
from layerdiff.models.model import Model
from layerdiff.trace.reading import read_trace
from layerdiff.trace.trace import Trace


def what_was_written(outcome: Outcome) -> Trace | None:
    """None where the engine crashed before it had written anything that can be read."""
    try:
        recorded = read_trace(outcome.trace) if outcome.trace and Path(outcome.trace).exists() else None
    except InputError:
        if outcome.crash:
            return None
        raise
    if recorded and recorded.records:
        return recorded
    if outcome.crash:
        return None
    raise InputError(
        "The engine ended without error but recorded nothing. Make it write its tensors to the path in "
        f"LAYERDIFF_TRACE, with layerdiff.Recorder(), numpy.savez or the C header. {last_words(outcome)}".strip()
    )


def nothing_recorded(model: Model, crash: str) -> Report:
    summary = f"the engine crashed ({crash}) and left nothing readable at LAYERDIFF_TRACE"
    advice = "Everything. layerdiff.Recorder and the C header write each tensor at once, so it survives a crash."
    return Report("inconclusive", summary, gaps=[advice], model=model.name)


def faults_of_capture(recorded: Trace, model: Model, refusal: InputError) -> Report:
    """A broken logger shows without the tokens, and is the first thing to mend."""
    from layerdiff.analysis.diff.listing import list_trace

    if not (findings := list_trace(recorded).findings):
        raise refusal
    return Report("diverges", "only the capture was checked", findings, gaps=[str(refusal)], model=model.name)


def last_words(outcome: Outcome) -> str:
    return f"The engine's output ended with: {' | '.join(outcome.last_lines)}" if outcome.last_lines else ""
