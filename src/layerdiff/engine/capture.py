"""Records what the kernels of a backend write. This is the engine `builtin` of `check` and `capture`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from layerdiff.capturing.options import EngineOptions
from layerdiff.dialects.builtin import declare
from layerdiff.engine.backend import Backend, Observer
from layerdiff.engine.loading import prepare
from layerdiff.engine.sampler import Choice, Sampler
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.progress import Progress
from layerdiff.trace.recorder import Recorder

OPTIONS = {"threads", "device", "fault"}


class Recording(Backend):
    """Another backend, with each of its calls written to a trace."""

    def __init__(self, model: Model, backend: Backend, recorder: Recorder, planted: str) -> None:
        super().__init__(backend.settings)
        self._graph, self._backend, self._recorder, self.precision = model.graph, backend, recorder, backend.precision
        recorder.describe(**declare(backend.precision, planted))

    def forward(self, start: int, tokens: Sequence[int], outputs: int, observer: Observer | None = None) -> Array:
        stop = start + len(tokens)

        def record(name: str, values: Array) -> None:
            positions = range(stop - len(values), stop) if len(values) < len(tokens) else None
            if not self._graph[name].width:
                values = values.reshape(len(values), self._graph[name].heads, -1).swapaxes(0, 1)
            self._recorder.record(name, values, positions=positions)

        self._recorder.begin_call(np.array(tokens))
        return self._backend.forward(start, tokens, outputs, record)

    def decode(self, start: int, tokens: Sequence[int], sampler: Sampler) -> Iterator[Choice]:
        greedy = not sampler.filters.temperature and sampler.filters.repetition_penalty == 1
        for choice in super().decode(start, tokens, sampler):
            self._recorder.record("next_token", np.array([choice.id]), greedy=greedy)
            yield choice


def capture(model: Model, run: Run, output: Path, options: EngineOptions, progress: Progress) -> str:
    progress("Loading the built-in engine", 0)
    settings = {name: getattr(options, name) for name in OPTIONS}
    backend, planted = prepare(model, context=len(run), rows=int(run.call_lengths.max()), **settings)
    with Recorder(output) as recorder:
        recording = Recording(model, backend, recorder, planted)
        for rows in run.call_rows:
            progress("Running the built-in engine", rows[0] / len(run))
            recording.forward(int(rows[0]), run.tokens[rows].tolist(), len(rows))
    return ""
