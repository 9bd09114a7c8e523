"""Checks what follows the logits: their softmax, and the token chosen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.formats_in_use import learn_precision
from layerdiff.analysis.observation import Observation
from layerdiff.analysis.pieces import Misfit, observe
from layerdiff.analysis.side_checks.result import Expected, SideResult
from layerdiff.finding import Cause, Finding
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.distance import distance
from layerdiff.numerics.formats import Array
from layerdiff.numerics.precision import Precision
from layerdiff.numerics.rounding import Noise
from layerdiff.numerics.sampling import softmax
from layerdiff.trace.rows import row_choices
from layerdiff.trace.trace import Record

_SAMPLES = 4
_LIMIT = 8.0


@dataclass
class Sampling:
    binding: Binding
    model: Model
    expected: Expected
    result: SideResult

    def check_probabilities(self, records: list[Record]) -> None:
        if not records:
            return
        try:
            observation = observe(self.model, self.model.graph["logits"], records, self.binding.run)
        except Misfit as misfit:
            self.result.gaps.append(f"{records[0].name}, because {misfit}.")
            return
        self.result.checked += 1
        # Logits that were not captured cost a replay for each part.
        parts = observation.parts() if self._has_logits(observation.rows) else [observation.sample(None)]
        if sum(map(len, parts)) < len(observation.rows):
            self.result.gaps.append(f"Only {len(parts[0])} rows of {records[0].name} were judged, for want of logits.")
        findings = (self._wrong_softmax(observation, rows) for rows in parts)
        self.result.findings += islice(filter(None, findings), 1)

    def _wrong_softmax(self, observation: Observation, rows: Array) -> Finding | None:
        observed, logits = observation.select(rows), self._logits(rows)
        if not np.isfinite(logits).all():
            return None
        rounding = Noise(Precision(observation.format), len(logits) - 1)
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        shares = weights[..., : observation.columns] / rounding.positive_sum(weights)
        exact, *draws = rounding.stored(shares, observation.format, observation.step)
        error, noise = distance(observed, exact), max(distance(each, exact) for each in draws)
        if error <= _LIMIT * noise:
            return None
        causes = _temperature(observed, logits[0], _LIMIT * noise)
        title = causes[0].engine_does if causes else "token_probs is not the softmax of the logits"
        return Finding(title, "engine", ["token_probs"], causes, error=error, noise=noise)

    def check_choices(self, records: Sequence[Record]) -> None:
        greedy = [record for record in records if record.attributes.get("greedy", True)]
        if len(greedy) < len(records):
            self.result.gaps.append("next_token, because decoding was not greedy.")
            return
        for record, rows in self._placed(records):
            if self._judge(record.load().reshape(-1), self._logits(rows), rows):
                return

    def check_generated(self, record: Record) -> None:
        """Judge greedy tokens that continue the input, each given those before it."""
        prompt, ids = self.binding.run.tokens, record.load().reshape(-1)
        ids = ids[len(prompt) :] if np.array_equal(ids[: len(prompt)], prompt) else ids
        if not len(ids) or not np.isin(ids, np.arange(self.model.vocabulary)).all():
            self.result.gaps.append(f"{record.name}, which holds no ids that continue the input.")
            return
        run = Run.from_calls([[*prompt, *ids[:-1].astype(int)]])
        self.model.check_input(run)
        rows = run.positions[len(prompt) - 1 :]
        noise = Noise(learn_precision(self.binding, self.model, None), _SAMPLES)
        ((_, logits),) = Evaluator(self.model.graph, self.model.store, run).values({"logits": rows}, noise)
        self.result.checked += 1
        self._judge(ids, noise.at("output", logits), rows)

    def _judge(self, ids: Array, logits: Array, rows: Array) -> bool:
        """Report the first id whose logit is below the largest by more than rounding explains."""
        for chosen, lanes, position in zip(ids.tolist(), logits.swapaxes(0, 1), rows.tolist(), strict=True):
            best = int(lanes[0].argmax())
            is_id = 0 <= chosen < lanes.shape[1] and chosen == int(chosen)
            noise = np.abs(lanes[1:, best] - lanes[0, best]).max() + (lanes[1:] - lanes[0]).std()
            if np.isfinite(lanes).all() and not (
                is_id and lanes[0, best] - lanes[0, int(chosen)] <= _LIMIT / 2 * noise
            ):
                title = (
                    f"After position {position} the engine chose id {chosen:g}, where greedy decoding chooses {best}"
                )
                advice = "If the engine sampled, leave next_token out, or record it with greedy=False."
                self.result.findings.append(Finding(title, nodes=["next_token"], next_step=advice))
                return True
        return False

    def _placed(self, records: Sequence[Record]) -> Iterator[tuple[Record, Array]]:
        for index, record in enumerate(records):
            choices = row_choices(record, index, len(records), self.binding.run)
            rows = next((rows for rows in choices if len(rows) == record.size), None)
            if rows is None:
                self.result.gaps.append(f"{record.name}, whose shape {list(record.shape)} does not fit the tokens.")
                return
            self.result.checked += index == 0
            yield record, rows

    def _has_logits(self, rows: Array) -> bool:
        return "logits" in self.binding.observed and self.binding.observed["logits"].covers(rows)

    def _logits(self, rows: Array) -> Array:
        """`[lanes, rows, vocabulary]`: the engine's own logits where it gave them, so that only this step is judged."""
        if not self._has_logits(rows):
            return self.expected("logits", rows)
        logits = self.binding.observed["logits"]
        return logits.pinned(rows, 0, Noise(Precision(logits.format), _SAMPLES))[0]


def _temperature(observed: Array, logits: Array, limit: float) -> list[Cause]:
    """The temperature that gives `observed` `[rows, columns]`, fitted on the first row, if there is one."""
    top = np.argsort(observed[0])[-8:]
    with np.errstate(all="ignore"):
        slope = float(np.ptp(np.log(observed[0, top])) / np.ptp(logits[0, top]))
        error = distance(observed, softmax(logits * np.float32(slope)))
    if not (slope > 0 and error <= limit):
        return []
    does, fix = f"token_probs has temperature {1 / slope:.3g}", "record the softmax before any temperature"
    params = {"temperature": round(1 / slope, 3)}
    return [
        Cause("sampling", "sampling.temperature", "reproduced", params, does, "the plain softmax", fix, error=error)
    ]
