"""Finds harmless rounding that leaves no mark on the format of any captured value.

A float32 engine with a 16-bit cache stores float32 everywhere, yet errs a thousand times more. The size of an error
never proves such rounding. Its pattern does: rounding the same values in the same way gives a deviation that
correlates with the error.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from layerdiff.analysis.allowances import Allowance, allowances
from layerdiff.analysis.implied_formats import input_format
from layerdiff.analysis.judge import SETTLED_LIMIT, Comparison
from layerdiff.analysis.replay import Replay
from layerdiff.analysis.witness import Witness, is_deep
from layerdiff.graph.attention import Attending, Cache
from layerdiff.graph.black_box import BlackBox
from layerdiff.graph.operations import Linear
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array
from layerdiff.numerics.precision import Precision

_LARGEST_ERROR = 0.2
_MOST_NODES = 6
_FEW_OPERATIONS = 4
_ROWS, _MOST_ROWS = 32, 128
_CLEAR = 0.5  # correlation
_RAISED = 1.2  # in units of noise; a tensor that rounds only where it may stays below


@dataclass
class HiddenRounding:
    declared: bool
    """The user gave the working type, or the trace lists all of its engine's rounding."""
    notes: list[str] = field(default_factory=list)
    takes_faint: bool = False
    """Many layers turn a small fault and rounding the same few ways, so a faint pattern waits until none is found."""
    put_off: bool = False
    """Whether one is waiting."""

    def find(self, replay: Replay, failures: Mapping[str, Comparison], searched: Array | None = None) -> Precision:
        """The replay's precision, with more rounding if the errors show it.

        Once a search has found no fault, the look is more thorough, and `failures` are of the rows that it `searched`.
        """
        thorough = searched is not None
        if not thorough and "logits" in failures and (looser := self._behind_logits(replay)):
            return looser
        for name in islice(_witnesses(replay, failures, thorough), _MOST_NODES):
            witness = Witness(replay, name, failures[name], _ROWS, searched)
            options = allowances(replay.precision, replay.store, self.declared)
            if shown := witness.shown([each for each in options if witness.is_worth_trying(each, thorough)]):
                correlation, allowance = shown
                if witness.deep and correlation < _CLEAR and not (thorough or self.takes_faint):
                    self.put_off = True
                    continue
                self.notes.append(f"{allowance.note}: the error at {name} has the pattern of that rounding.")
                return allowance.precision
            if len(witness.region) > _FEW_OPERATIONS and (looser := self._like_operands(replay, name)):
                return looser
        return replay.precision

    def _behind_logits(self, replay: Replay) -> Precision | None:
        """With little else captured, the values that the logits were made from tell the working type."""
        if self.declared or replay.precision.working != FLOAT32 or not is_deep(replay.region("logits")):
            return None
        working = input_format(replay.observed["logits"], replay.store)
        if working == FLOAT32:
            return None
        twin = ", as they would in TF32" * (working == FLOAT16)
        self.notes.append(f"The logits are products of values that fit {working.name}{twin}.")
        return replace(replay.precision, working=working)

    def _like_operands(self, replay: Replay, name: str) -> Precision | None:
        """Products that read 16 bits mostly give 16 bits too, which the few values that were captured may not show."""
        working = next((each for each in (FLOAT16, BFLOAT16) if each == replay.precision.at("operand")), None)
        if self.declared or working is None or working == replay.precision.working:
            return None
        looser = replace(replay, precision=replace(replay.precision, working=working))
        if looser.judge([name])[name].fails:
            return None
        self.notes.append(f"Results are in {working.name} too, to judge by the size of the error at {name}.")
        return looser.precision

    def by_size(self, replay: Replay, results: Mapping[str, Comparison], failing: Sequence[str]) -> Allowance | None:
        """Rounding that would make errors of just this size everywhere, though nothing shows that it is there."""
        roles = {replay.graph[name].role for name in failing}
        peers = [each for name, each in results.items() if replay.graph[name].role in roles]
        sample = spread_out(np.array(failing), 4).tolist()
        if (
            np.mean([each.ratio > _RAISED for each in peers]) < 0.75
            or not all(results[name].error < _LARGEST_ERROR for name in failing)
            or _systematic(replay, sample[0])
        ):
            return None
        agreeing = {replay.graph[name].role: name for name in results if replay.graph[name].role not in roles}
        witness = Witness(replay, sample[0], results[sample[0]], _MOST_ROWS)

        def fits(name: str, loosely: Comparison) -> bool:
            """Rounding spares no token, where most faults grow with the position or skip the first."""
            if loosely.fails or loosely.ratio > _RAISED:
                return False
            if witness.deep:  # a few roundings of outliers decide each row, so rows differ widely
                return bool(loosely.ratio > 0.1 and results[name].row_ratios.min() > SETTLED_LIMIT)
            return bool(loosely.ratio > 0.3 and loosely.row_ratios.min() > 0.3 * loosely.ratio)

        for allowance in allowances(replay.precision, replay.store, self.declared):
            looser = replace(replay, precision=allowance.precision)
            if all(fits(name, each) for name, each in looser.judge(sample).items()):
                others = looser.judge(agreeing.values())
                spared = sum(each.noise > 2 * results[name].noise and each.ratio < 0.3 for name, each in others.items())
                refuted = witness.deep and not allowance.in_working_type and witness.refutes(allowance)
                if spared <= len(roles) // 2 and not refuted:
                    return allowance
        return None


def _witnesses(replay: Replay, failures: Mapping[str, Comparison], thorough: bool) -> Iterator[str]:
    """For each role, the failing node that is least likely to hold a fault too, and the one nearest to the tokens."""
    # Rounding seldom spares a token, so uneven errors are looked at only once no fault explains them.
    names = [
        name
        for name, each in failures.items()
        if each.error < _LARGEST_ERROR and (thorough or each.row_ratios.min() > 0.02 * np.median(each.row_ratios))
    ]
    chosen: list[str] = []
    for order in (sorted(names, key=lambda name: failures[name].error), names):
        roles = set()
        for name in order:
            if replay.graph[name].role not in roles and _has_product(replay, name):
                roles.add(replay.graph[name].role)
                if name not in chosen:
                    chosen.append(name)
                    yield name


def _has_product(replay: Replay, name: str) -> bool:
    """An engine that rounds more does so in its products; where only a norm or RoPE does, that is a fault."""
    operations = (replay.graph[each].operation.core for each in replay.region(name))
    return any(isinstance(each, Linear | Attending | Cache | BlackBox) for each in operations)


def _systematic(replay: Replay, name: str) -> bool:
    """Whether much of the error follows the right value, or is shared by all tokens, as that of rounding is not."""
    observation = replay.observed[name]
    rows = observation.rows[:_ROWS]
    rows = rows[np.sort(np.unique(replay.run.tokens[rows], return_index=True)[1])]  # equal tokens can round alike
    ((_, values),) = replay.evaluator.values({name: rows}, columns=observation.columns)
    if observation.judged(rows) is not None:
        return False
    # Rounding can shift a whole row, and the right logits of some models are mostly such a shift too.
    centred = (each - each.mean(axis=1, keepdims=True) for each in (values[0], observation.select(rows) - values[0]))
    expected, error = (each / (np.linalg.norm(each, axis=1, keepdims=True) + 1e-30) for each in centred)
    shared = float(np.square(error.mean(axis=0)).sum()) - 1 / len(rows)
    return abs(float(np.vecdot(expected, error).mean())) > 0.8 or shared > 0.5
