"""Checks lines that give only a tensor's minimum, maximum, mean and the like."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.formats_in_use import learn_precision
from layerdiff.analysis.side_checks.result import Expected, SideResult
from layerdiff.finding import Finding
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.numerics.rounding import Noise
from layerdiff.report.text import figure, shortened
from layerdiff.trace.rows import row_choices
from layerdiff.trace.trace import Record

_SAMPLES = 6
_LIMIT = 10.0
_SUMMING = 2e-5  # of a float32 running sum, relative to the size of its terms
_STATISTICS: dict[str, Callable[[Array], Array]] = {
    "min": lambda lanes: lanes.min(axis=1),
    "max": lambda lanes: lanes.max(axis=1),
    "mean": lambda lanes: lanes.mean(axis=1, dtype=np.float64),
    "sum": lambda lanes: lanes.sum(axis=1, dtype=np.float64),
    "std": lambda lanes: lanes.std(axis=1, dtype=np.float64),
    "rms": lambda lanes: np.sqrt(np.square(lanes, dtype=np.float64).mean(axis=1)),
}


def check_statistics(
    records: Mapping[str, Sequence[Record]], binding: Binding, model: Model, expected: Expected, result: SideResult
) -> None:
    """Statistics cannot be pinned, so everything after the first misfit may follow from it."""
    run = binding.run
    usable = [name for name in records if name in model.graph and model.graph[name].width]
    usable = [name for name in usable if _row_options(records[name], 0, run)]
    if rest := [name for name in records if name not in usable]:
        result.gaps.append(
            f"Statistics of no known node and token: {shortened(rest, 3)}. --names maps labels to nodes."
        )
    if not usable:
        return
    declared = records[usable[0]][0].type if binding.precision is None else None
    noise = Noise(learn_precision(binding, model, declared), _SAMPLES)
    # One sweep for all, because `expected` would start from the tokens for each. It confirms what this finds.
    sweep = Evaluator(model.graph, model.store, run, binding.observed).values(
        dict.fromkeys(usable, run.positions), noise
    )
    for index, (name, lanes) in enumerate(sweep):
        result.checked += 1
        misfit = _misfit(records[name], noise.at("output", lanes), run)
        if misfit and _misfit(records[name], expected(name, run.positions), run):
            advice = "Record whole tensors here and just before, so that the operation and the cause can be found."
            title = f"The statistics of {records[name][0].name} are wrong"
            result.findings.append(Finding(title, nodes=[name], shape=misfit, next_step=advice))
            if later := len(usable) - index - 1:
                result.gaps.append(f"The statistics of {later} later tensors, which that fault may have changed.")
            return


def _row_options(records: Sequence[Record], index: int, run: Run) -> list[Array]:
    """A line may sum up a forward call or one token of it, and does not say which."""
    choices = row_choices(records[index], index, len(records), run)
    if records[index].positions is not None:
        return [*choices, *(np.flatnonzero(run.calls == run.calls[rows[0]]) for rows in choices)]
    one_token = [run.positions[index : index + 1]] if index < len(run) else []
    first_call = [np.flatnonzero(run.calls == 0)] if len(records) == 1 else []
    # Past the known calls, a line may be of a generated token.
    return [*choices, *(rows[:1] for rows in choices[:1]), *one_token, *first_call] if choices else []


def _misfit(records: Sequence[Record], lanes: Array, run: Run) -> str:
    """The first statistic that fits no reading of its line, in words. `lanes` is `[lanes, tokens, width]`."""
    for index, record in enumerate(records):
        misfits = [
            _compare(record, lanes[:, rows].reshape(len(lanes), -1)) for rows in _row_options(records, index, run)
        ]
        if misfits and all(misfits):
            return misfits[0]
    return ""


def _compare(record: Record, lanes: Array) -> str:
    with np.errstate(all="ignore"):
        typical = float(np.sqrt(np.square(lanes[1:] - lanes[0]).mean()))
        for key, value in zip(record.attributes["statistics"], record.load().tolist(), strict=True):
            exact, *draws = _STATISTICS[key](lanes).tolist()
            # Rounded weights err alike for every token, so a mean gains less from its many terms than draws do.
            floor = (typical / 32 + _SUMMING * float(np.abs(lanes[0]).mean())) * (lanes.shape[1] if key == "sum" else 1)
            floor += abs(exact) / lanes.shape[1] / _LIMIT if key == "std" else 0  # either divisor
            noise = float(np.sqrt(np.square(np.subtract(draws, exact)).mean())) + floor
            if not abs(value - exact) <= _LIMIT * noise + record.step:
                return f"its {key} is {figure(value, 5)}, where the model gives {figure(exact, 5)}"
    return ""
