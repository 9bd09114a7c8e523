"""Finds harmless rounding that leaves no mark on the format of any captured value.

A float32 engine with a 16-bit cache stores float32 everywhere, yet errs a thousand times more. The size of an error
never proves such rounding. Its pattern does: rounding the same values in the same way gives a deviation that
correlates with the error, and no fault does that by chance.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerdiff.analysis.causes.trial import Deadline, Trial, column_limit
from layerdiff.analysis.formats_in_use import cache_points, product_points
from layerdiff.analysis.judge import SETTLED_LIMIT, Comparison
from layerdiff.analysis.replay import Replay
from layerdiff.faults.definition import Edit
from layerdiff.faults.edits import after, before, chain, change, reweigh, rounded, within_scopes
from layerdiff.faults.varieties import TiledLinear
from layerdiff.graph.attention import Attending, Cache
from layerdiff.graph.black_box import BlackBox
from layerdiff.graph.node import Node, Operation
from layerdiff.graph.operations import Add, Linear
from layerdiff.graph.run import spread_out
from layerdiff.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Q8_0, TRUNCATED_TF32, Array, BlockFormat, Format
from layerdiff.numerics.precision import Point, Precision
from layerdiff.weights.store import Store, Weight

_LARGEST_ERROR = 0.2
_MOST_NODES = 6
_DEEP = 40  # operations in a region: more than two layers
_RAISED = 1.2  # in units of noise; a tensor that rounds only where it may stays below
_SIGNIFICANCE = 5.0  # standard errors


@dataclass(frozen=True)
class Allowance:
    note: str
    precision: Precision
    imitations: list[Edit]
    """The ways in which engines do this rounding."""
    in_working_type: bool = False
    """It needs no format that the trace has not shown."""


def _on(kinds: type[Operation], edit: Edit) -> Edit:
    return lambda node: edit(node) if isinstance(node.operation.core, kinds) else None


def allowances(precision: Precision, store: Store, declared: bool) -> Iterator[Allowance]:
    """The harmless rounding that `precision` does not allow yet, the finest first."""

    def cast(number_format: Format) -> Edit:
        def make(weight: Weight) -> Weight | None:
            narrow = store.tensors[weight.name].type in ("bfloat16", "float16" if number_format.bits > 8 else "")
            return None if narrow else weight.viewed(number_format.round)

        return chain(*(reweigh(name, make) for name in ("weight", "bias", "table", "position_table")))

    def allowing(note: str, points: dict[Point, Format | BlockFormat], *imitations: Edit) -> Iterator[Allowance]:
        if (looser := precision.allowing(points)) != precision:
            yield Allowance(note, looser, list(imitations))

    def by_role(edit: Edit, *roles: str) -> Edit:
        return lambda node: edit(node) if node.role in roles else None

    for each in (FLOAT16, BFLOAT16):
        stored = _on(Cache, after(each.round))
        imitations: tuple[Edit, ...] = stored, rounded(cache_points(each)), by_role(stored, "v_cache")
        yield from allowing(f"The KV cache holds {each.name}", cache_points(each), *imitations)
        if declared:
            continue
        inputs = _on(Linear, rounded({"operand": each}))
        name = "TF32 or float16" if each == FLOAT16 else each.name
        imitations = (
            inputs,
            cast(each),
            chain(inputs, cast(each)),
            chain(cast(each), rounded({"operand": each, **cache_points(each)})),
        )
        yield from allowing(f"Weights or the inputs of products are cast to {name}", product_points(each), *imitations)
        if each == FLOAT16:
            truncating = _on(Linear, chain(before(0, TRUNCATED_TF32.round), cast(TRUNCATED_TF32)))
            yield from allowing("The inputs of products are cut to TF32", product_points(TRUNCATED_TF32), truncating)
        if precision.working.bits > each.bits:
            output = rounded({"output": each})
            roles = "attn_norm", "q", "k", "v", "q_rope", "k_rope", "attn", "attn_out", "ffn_norm", "ffn_act", "ffn_out"

            def all_but_sums(node: Node, output: Edit = output) -> Node | None:
                return None if isinstance(node.operation.core, Add) else output(node)

            styles = output, all_but_sums, by_role(output, *roles), rounded({"output": each, "intermediate": each})
            imitated = [chain(cast(each), style) for style in styles]
            yield Allowance(f"The engine works in {each.name}", replace(precision, working=each), imitated)
    yield from allowing("The KV cache is quantised to 8 bits", {"cache": Q8_0}, _on(Cache, after(Q8_0.round)))
    if not precision.quantised_operands and any(tensor.block > 1 for tensor in store.tensors.values()):
        imitation = _on(Linear, rounded({"operand": Q8_0}))
        yield Allowance("Activations are quantised to 8 bits", replace(precision, quantised_operands=True), [imitation])
    working = precision.working
    for tile in (256, 128, 64, 32, 16, 8) if working != FLOAT32 else ():
        if precision.at("partial_sum") == FLOAT32 or tile < precision.tile:
            looser = replace(precision.allowing({"partial_sum": working}), tile=tile)
            tiled = (change(TiledLinear, tile=tile, sum_format=working, rounds_parts=parts) for parts in (False, True))
            imitated = [chain(_on(Linear, chain(cast(working), each)), rounded({"output": working})) for each in tiled]
            yield Allowance(f"Partial sums of products are kept in {working.name}", looser, imitated, tile >= 16)


@dataclass
class HiddenRounding:
    declared: bool
    """The user gave the working type, or the trace lists all of its engine's rounding."""
    notes: list[str] = field(default_factory=list)
    _adopted: list[Edit] = field(default_factory=list)

    def find(self, replay: Replay, failures: Mapping[str, Comparison], thorough: bool) -> Precision:
        """The replay's precision, with one more allowance if the errors show its pattern."""
        smallest: dict[str, str] = {}
        for name in sorted(failures, key=lambda name: failures[name].error):
            ratios = failures[name].row_ratios
            # Rounding seldom spares a token, so uneven errors are looked at only once no fault explains them.
            even = ratios.min() > 0.02 * np.median(ratios)
            # An engine that rounds more does so in its products; where only a norm or RoPE does, that is a fault.
            product = (
                len(smallest) < _MOST_NODES
                and replay.graph[name].role not in smallest
                and any(
                    isinstance(replay.graph[each].operation.core, Linear | Attending | Cache | BlackBox)
                    for each in replay.region(name)
                )
            )
            if product and failures[name].error < _LARGEST_ERROR and (even or thorough):
                smallest[replay.graph[name].role] = name
        for name in smallest.values():
            if found := self._shown_at(replay, name, failures[name], thorough):
                allowance, imitation = found
                self._adopted.append(imitation)
                self.notes.append(f"{allowance.note}: the error at {name} has the pattern of that rounding.")
                return allowance.precision
        return replay.precision

    def by_size(self, replay: Replay, results: Mapping[str, Comparison], failing: Sequence[str]) -> Allowance | None:
        """Rounding that would make errors of just this size everywhere, though nothing shows that it is there."""
        roles = {replay.graph[name].role for name in failing}
        peers = [each for name, each in results.items() if replay.graph[name].role in roles]
        if np.mean([each.ratio > _RAISED for each in peers]) < 0.75 or any(
            not results[name].error < _LARGEST_ERROR for name in failing
        ):
            return None
        sample = spread_out(np.array(failing), 4).tolist()
        if _systematic(replay, sample[0]):
            return None
        agreeing = {replay.graph[name].role: name for name in results if replay.graph[name].role not in roles}

        def spares_no_token(name: str, loosely: Comparison) -> bool:
            """As rounding does, where most faults grow with the position or skip the first."""
            if len(replay.region(name)) > _DEEP:  # a few roundings of outliers decide each row, so rows differ widely
                return bool(results[name].row_ratios.min() > SETTLED_LIMIT)
            return bool(loosely.row_ratios.min() > 0.3 * loosely.ratio)

        for allowance in allowances(replay.precision, replay.store, self.declared):
            looser = replace(replay, precision=allowance.precision)
            if all(
                0.3 < each.ratio < _RAISED and not each.fails and spares_no_token(name, each)
                for name, each in looser.judge(sample).items()
            ):
                others = looser.judge(agreeing.values())
                spared = sum(each.noise > 2 * results[name].noise and each.ratio < 0.3 for name, each in others.items())
                if spared <= len(roles) // 2:
                    return allowance
        return None

    def _shown_at(
        self, replay: Replay, name: str, failure: Comparison, thorough: bool
    ) -> tuple[Allowance, Edit] | None:
        region = replay.region(name)
        rows = replay.observed[name].rows
        bad = rows[failure.bad_rows] if failure.bad_rows.mean() < 0.7 and failure.ratio > 12 else rows
        rows = bad[: 32 if thorough or failure.ratio > 12 else 12] if len(region) > _DEEP else spread_out(bad, 32)
        columns = column_limit(replay, name, failure.bad_channels)
        trial = Trial(replay, name, rows, region, Deadline.after(np.inf), columns)
        options = [
            (allowance, imitation)
            for allowance in allowances(replay.precision, replay.store, self.declared)
            if _may_explain(allowance.precision, replay.precision, failure, len(region), thorough)
            for imitation in allowance.imitations
        ]
        edits = [*self._adopted, *(imitation for _, imitation in options)]
        variants = [
            {each: node for each in region if (node := within_scopes(edit, replay.graph[each]))} for edit in edits
        ]
        if not options or not any(variants[len(self._adopted) :]):
            return None
        errors = trial.whiten(trial.outputs([{}, *variants])).astype(np.float64)
        error, effects = -errors[0], errors[1:] - errors[0]
        for known in effects[: len(self._adopted)].copy():  # what is explained already is no evidence for more
            unit = known / (np.linalg.norm(known) + 1e-300)
            error -= np.vdot(error, unit) * unit
            effects -= np.einsum("kij,ij->k", effects, unit)[:, None, None] * unit
        strengths = [_resemblance(error, effect) for effect in effects[len(self._adopted) :]]
        return options[int(np.argmax(strengths))] if max(strengths) > 0 else None


def _systematic(replay: Replay, name: str) -> bool:
    """Whether much of the error follows the right value, or is shared by all tokens, as that of rounding is not."""
    observation = replay.observed[name]
    rows = observation.rows[:32]
    ((_, values),) = replay.evaluator.values({name: rows}, columns=observation.columns)
    if observation.judged(rows) is not None:
        return False
    expected, error = values[0], observation.select(rows) - values[0]
    expected, error = (each / (np.linalg.norm(each, axis=1, keepdims=True) + 1e-30) for each in (expected, error))
    shared = float(np.square(error.mean(axis=0)).sum()) - 1 / len(rows)
    return abs(float(np.vecdot(expected, error).mean())) > 0.8 or shared > 0.5


def _may_explain(looser: Precision, current: Precision, failure: Comparison, region_size: int, thorough: bool) -> bool:
    """Imitating partial sums is slow, so it is tried only on errors of the size that they make."""
    if looser.at("partial_sum") == current.at("partial_sum") and looser.tile == current.tile:
        return True
    return failure.ratio < 12 and (region_size < 4 or (thorough and (region_size < _DEEP or looser.tile >= 32)))


def _resemblance(error: Array, effect: Array) -> float:
    """The mean correlation of the rows, where it is beyond chance and the sizes fit; else 0."""
    if len(error) < 8:  # too few rows to tell their scatter, so parts of rows stand in
        error, effect = (each[:, : each.shape[1] // 8 * 8].reshape(len(each) * 8, -1) for each in (error, effect))
    sizes = np.linalg.norm(error, axis=1), np.linalg.norm(effect, axis=1)
    if not error.size or not 0.2 < np.median(sizes[1] / (sizes[0] + 1e-300)) < 2.5:
        return 0.0
    products = error * effect / (sizes[0] * sizes[1] + 1e-300)[:, None]
    # Rounded weights err alike in every row, and a rounded factor alike in every column, so both ways must hold.
    for parts in (products.sum(axis=1), products.sum(axis=0)):
        if parts.mean() <= _SIGNIFICANCE * parts.std() / np.sqrt(len(parts)):
            return 0.0
    correlation = float(products.sum() / len(error))
    return correlation if correlation > _SIGNIFICANCE / np.sqrt(error.size) else 0.0
