"""Cuts each finding down to the tensors that whoever fixes the kernel needs."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import numpy as np

from layerdiff.analysis.check import Examination
from layerdiff.analysis.judge import Yardstick, compare, tally
from layerdiff.analysis.observation import Observation
from layerdiff.analysis.replay import CAREFUL_SAMPLES, Replay
from layerdiff.drafts import may_create
from layerdiff.errors import InputError
from layerdiff.finding import Finding, Report
from layerdiff.graph.node import Node
from layerdiff.graph.operations import Embed
from layerdiff.graph.plan import make_plan
from layerdiff.numerics.formats import Array
from layerdiff.report.explanation import explain
from layerdiff.report.markdown import bulleted, escaped, labelled
from layerdiff.report.text import counted, figure, shortened
from layerdiff.trace.trace import Record, Trace
from layerdiff.trace.writing import write_safetensors
from layerdiff.untrusted import user_path

_MOST_WEIGHT_VALUES = 1 << 28  # a gigabyte; a deeper region is most of the model file
_LISTED_OPERATIONS = 24
_USAGE = """\
# Reproductions

Each file holds one faulty operation: what the engine gave it, and what should and did come out. Run your kernel on the
`input.*` and `weight.*` tensors. While the fault is there it gives `actual`; once it is fixed, `expected`.

```python
import numpy as np
from safetensors.numpy import load_file

case = load_file("{file}")
output = case["actual"]  # put your kernel's output here
print(np.linalg.norm(output - case["expected"]) / np.linalg.norm(case["expected"]))
```

Values are float32 `[rows, width]`, matrices `[outputs, inputs]`, and scores and probabilities `[heads, rows, keys]`.
`positions` and `positions.NAME` give the token position of each row of the output and of an input. `cause` is the
output with the fault replayed, and `blocks.NAME` a quantised weight's bytes as the file holds them."""


def check_repro_folder(folder: str | os.PathLike[str]) -> Path:
    path = user_path(folder)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} is not an empty folder, so it was left alone. Give --repro a new or empty one.")
    if not may_create(path / "README.md"):
        raise InputError(f"The folder {path} cannot be written. Give --repro one that you may write to.")
    return path


def save_repros(examination: Examination, report: Report, folder: Path) -> str:
    """Write a file for each finding of `report` that a replay measured, and say what was written."""
    own = examination.report.findings
    replayed = [
        (number, finding, finding.evidence_node)
        for number, finding in enumerate(report.findings, 1)
        if any(finding is each for each in own) and finding.evidence_node in examination.reference.observed
    ]
    if not replayed:
        return "--repro saved nothing, since no operation was found faulty."
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{number}-{target}.safetensors" for number, _, target in replayed]
    blocks = [_USAGE.format(file=names[0])]
    for name, (_, finding, target) in zip(names, replayed, strict=True):
        case = _cut(examination, str(target))
        with_cause = any(cause.status != "partial" for cause in finding.causes)
        write_safetensors(Trace(name, list(case.records(with_cause))), _unused(folder / name))
        blocks += [f"## {name}", *case.describe(finding, report)]
    _unused(folder / "README.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return f"Saved {counted(len(names), 'reproduction')}. {folder / 'README.md'} says what to run."


def _unused(path: Path) -> Path:
    """The folder was empty before the engine ran, but the engine may have written there."""
    if path.exists():
        raise InputError(f"{path} exists, so it was left alone. Give --repro a folder that nothing else writes to.")
    return path


@dataclass(frozen=True)
class _Case:
    reference: Replay
    imitation: Replay
    target: Observation
    rows: Array
    expected: Array
    """`[rows, columns]`"""
    noise: float
    keys: int
    """The number of leading positions that attention reads."""
    inputs: dict[str, Array]
    """The rows of each captured value that is read."""
    computed: dict[str, Array]
    """The rows that each operation computes."""

    @property
    def operations(self) -> list[Node]:
        return [self.reference.graph[name] for name in self.computed]

    def records(self, with_cause: bool) -> Iterator[Record]:
        yield Record.holding("tokens", self.reference.run.tokens)
        yield Record.holding("positions", self.rows.astype(np.int64))
        for name, rows in self.inputs.items():
            source = self.reference.observed[name]
            yield Record.holding(f"input.{name}", self._laid_out(source, source.select(rows)))
            yield Record.holding(f"positions.{name}", rows.astype(np.int64))
        outputs = {"expected": self.expected, "actual": self.target.select(self.rows)}
        if with_cause:
            ((_, lanes),) = self.imitation.evaluator.values({self.target.node.name: self.rows})
            outputs["cause"] = lanes[0, :, : self.target.columns]
        judged = self.target.judged(self.rows)
        for name, values in outputs.items():
            shown = values if judged is None else np.where(judged, values, 0)
            yield Record.holding(name, self._laid_out(self.target, shown))
        if self.holds_weights:
            yield from self._weights()

    @property
    def holds_weights(self) -> bool:
        return sum(record.size for record in self._weights()) <= _MOST_WEIGHT_VALUES

    def _laid_out(self, observation: Observation, values: Array) -> Array:
        node = observation.node
        if node.width:
            return values.astype(np.float32)
        return values.reshape(len(values), node.heads, -1).swapaxes(0, 1)[..., : self.keys].astype(np.float32)

    def _weights(self) -> Iterator[Record]:
        """Each is read only when it is written."""
        store, run = self.reference.store, self.reference.run
        stored = {}
        for node in self.operations:
            for part, weight in node.operation.weights().items():
                name, shape = f"weight.{node.name}" + f".{part}" * (part != "weight"), weight.shape
                load: Callable[[], Array] = partial(weight.read, store)
                if isinstance(node.operation, Embed):  # only the rows that are looked up
                    indices = (run.tokens if part == "table" else run.positions)[self.computed[node.name]]
                    shape, load = (len(indices), shape[1]), partial(weight.rows, store, indices)
                elif store.tensors[weight.name].block > 1:
                    stored[weight.name] = store.tensors[weight.name]
                yield Record(name, "float32", shape, load)
        for name, tensor in stored.items():
            yield Record(f"blocks.{name}", "uint8", (tensor.shape[0], tensor.size // tensor.shape[0]), tensor.raw)

    def describe(self, finding: Finding, report: Report) -> Iterator[str]:
        run, first = self.reference.run, self.rows[0]
        positions = shortened(map(str, self.rows.tolist()), 8)
        call = f"{counted(run.call_stop[first] - run.call_start[first], 'token')} from position {run.call_start[first]}"
        yield escaped(finding.title)
        lines = [
            *explain(finding, report),
            (
                "rows",
                f"position {positions}; the engine ran position {first} in a call of {call}",
            ),
            ("when fixed", f"the error falls to about {figure(self.noise)}, at {self.reference.precision}"),
            ("weights", "" if self.holds_weights else "left out for their size: read them from the model file"),
        ]
        yield labelled(lines)
        yield "What is computed:"
        rest = len(self.operations) - _LISTED_OPERATIONS
        yield bulleted(
            [*[f"{rest} earlier operations"] * (rest > 0), *map(_formula, self.operations[-_LISTED_OPERATIONS:])]
        )


def _cut(examination: Examination, name: str) -> _Case:
    reference, imitation = examination.reference, examination.imitation
    target = reference.observed[name]
    sample = target.sample(next(node.first_bad_position for node in examination.report.nodes if node.name == name))
    ((_, yardstick),) = reference.yardsticks({name: sample}, CAREFUL_SAMPLES)
    attends = any(reference.graph[each].operation.spanning for each in reference.region(name))
    chosen = _fewest_rows(target, sample, yardstick, early=attends)
    rows = sample[chosen]
    inputs: dict[str, Array] = {}
    # The faulty operation may read what the right one does not: another tensor, or later keys.
    right, faulty = (
        make_plan(each.graph, each.run, {name: rows}, each.observed).steps for each in (reference, imitation)
    )
    keys = _keys_read(examination, name, rows)
    for step in (*right, *faulty):
        source = reference.observed.get(step.node.name)
        if source and len(read := np.intersect1d(step.needed[step.needed < keys], source.rows)):
            inputs[step.node.name] = np.union1d(inputs.get(step.node.name, read), read)
    computed = {step.node.name: step.computed for step in right if len(step.computed)}
    noise = float(yardstick.row_noise[chosen].max())
    return _Case(reference, imitation, target, rows, yardstick.expected[chosen], noise, keys, inputs, computed)


def _keys_read(examination: Examination, name: str, rows: Array) -> int:
    """Up to the last row or, where the faulty operation looks ahead or nothing explains it, to the end of its call."""
    imitation = examination.imitation
    operations = [imitation.graph[each].operation for each in imitation.region(name)]
    explained = not imitation.judge([name])[name].fails
    stays_causal = explained and not any(each.looks_ahead for each in operations)
    return int(rows[-1] + 1 if stays_causal else imitation.run.call_stop[rows[-1]])


def _fewest_rows(target: Observation, rows: Array, yardstick: Yardstick, early: bool) -> Array:
    """Indices of rows that fail by themselves. Attention needs all earlier keys, so it asks for `early` ones."""
    values, judged = target.select(rows), target.judged(rows)

    def excess(chosen: Array) -> float:
        part = Yardstick(*(getattr(yardstick, each.name)[chosen] for each in fields(yardstick)))
        with np.errstate(all="ignore"):
            return compare(tally(values[chosen], part, None if judged is None else judged[chosen])).excess

    alone = np.array([excess(np.array([index])) for index in range(len(values))])
    if early and alone.max() > 1:
        # Half way up in orders of magnitude: plain to see, and still one of the first.
        return np.flatnonzero(alone >= math.sqrt(alone.max()))[:1]
    worst = np.argsort(-alone, kind="stable")
    candidates = (np.sort(worst[:count]) for count in range(1, len(worst)))
    return next((chosen for chosen in candidates if excess(chosen) > 1), np.arange(len(worst)))


def _formula(node: Node) -> str:
    operation = node.operation
    settings = {each.name: getattr(operation, each.name) for each in fields(operation)}
    weights = [f"{part}={weight.name}" for part, weight in operation.weights().items()]
    if settings.pop("experts", None):
        weights = [shortened(weights, 3)]
    plain = [f"{name}={value}" for name, value in settings.items() if isinstance(value, int | float | str | tuple)]
    return f"{node.name} = {type(operation).__name__}({', '.join([*node.inputs, *weights, *plain])})"
