"""Compares two traces, tensor by tensor."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from layerdiff.analysis.diff.limits import JUMP, Limits, explaining, within
from layerdiff.analysis.diff.measuring import Measures, Tolerance, first_mismatch, measure
from layerdiff.analysis.diff.pairing import Aligned, align, shared_names
from layerdiff.analysis.diff.relations import MOST_VALUES, PERMUTED_COLUMNS, find_relation
from layerdiff.analysis.diff.side import Side
from layerdiff.analysis.workers import run_tasks
from layerdiff.finding import Finding
from layerdiff.progress import Progress
from layerdiff.report.text import counted, figure, shortened
from layerdiff.report.trace_results import PairDiff, TensorDiff
from layerdiff.trace.node_names import INPUT_NAMES, execution_key, node_role

_MOST_RELATIONS = 8
_SPARSE = 4
_WORTH_THREADS = 1 << 16  # values in a tensor; on fewer, threads only wait for the interpreter's lock
_ROTATED = ("q", "k", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache")


@dataclass
class Pair:
    first: Side
    second: Side
    precision: str
    tolerance: Tolerance | None
    tensors: dict[str, TensorDiff] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _partial: list[str] = field(default_factory=list)
    _searches: int = 0

    def compare(self, progress: Progress) -> None:
        names = shared_names(self.first, self.second)
        limits = Limits(self.precision, sparse=_is_sparse(names))
        reordered = self._reorders_heads(names, limits)
        if reordered:
            self.notes.append(
                "The two order the values of Q and K differently, so those were compared as sets where rows are whole."
            )
            names = [name for name in names if node_role(name) not in _ROTATED or not self._is_cut(name)]
        as_sets = [reordered and node_role(name) in _ROTATED for name in names]
        tasks = [partial(self._measure, *each) for each in zip(names, as_sets, strict=True)]
        done = partial(progress, f"Comparing {self.first.letter} with {self.second.letter}")
        size = sum(record.size for name in names for record in self.first.records[name])
        measured = run_tasks(tasks, None, done) if size > _WORTH_THREADS * len(tasks) else [task() for task in tasks]
        for name, found, as_set in zip(names, measured, as_sets, strict=True):
            self.tensors[name] = tensor = self._judge(name, found, limits, as_set)
            if tensor.status == "agrees" and not self._step(name):
                limits.largest = max(limits.largest, tensor.error or 0.0)

    @property
    def only_in(self) -> dict[str, list[str]]:
        return {
            side.letter: [name for name in side.records if name not in other.records and name not in INPUT_NAMES]
            for side, other in ((self.first, self.second), (self.second, self.first))
        }

    @property
    def gaps(self) -> list[str]:
        gaps = [
            f"{counted(len(names), 'tensor')} only in {letter}: {shortened(names, 3)}."
            for letter, names in self.only_in.items()
            if names
        ]
        if self._partial:
            shapes = " and ".join(map(str, self.tensors[self._partial[0]].shapes))
            gaps.append(f"Rows or columns that one side lacks, of {shortened(self._partial, 3)} (shapes {shapes}).")
        return gaps

    def outcome(self, ignored: set[str]) -> tuple[PairDiff, list[Finding]]:
        """The result, leaving out the tensors that a logger spoilt."""
        tensors = [each for name, each in self.tensors.items() if name not in ignored]
        diverging = [each for each in tensors if each.status == "diverges"]
        misshapen = [each for each in tensors if each.status == "shape mismatch"]
        unpaired = min(map(len, self.only_in.values()))
        enough = len(tensors) >= unpaired and any(each.name != "embed" for each in tensors)
        result = PairDiff(
            [self.first.letter, self.second.letter],
            "diverges" if diverging or misshapen else "agrees" if enough else "inconclusive",
            self.precision,
            next((each.name for each in tensors if each.status != "agrees"), None),
            tensors=list(self.tensors.values()),
            only_in=self.only_in,
        )
        findings = []
        if diverging:
            earlier = [each for each in tensors[: tensors.index(diverging[0])] if each.status == "agrees"]
            before = max((each.error or 0.0 for each in earlier), default=0.0)
            gradual = 0 < (diverging[0].error or 0.0) < JUMP * before and not diverging[0].not_finite
            result.onset = "drift" if gradual else "jump"
            findings.append(self._divergence(diverging, earlier, before, gradual))
            # Later tensors differ because the first does, unless they differ in a simple way of their own.
            others = {
                each.relation: each for each in diverging[::-1] if each.relation not in ("", diverging[0].relation)
            }
            findings += [self._finding(each, f"{each.name} differs too") for each in list(others.values())[::-1]]
        if misshapen:
            one = misshapen[0]
            title = f"Shape mismatch: {one.name} is {one.shapes[0]} in {self.first.letter}"
            title += f" and {one.shapes[1]} in {self.second.letter}{one.relation and ', ' + one.relation}"
            findings.append(Finding(title, nodes=[each.name for each in misshapen]))
        order = list(self.tensors)
        return result, sorted(findings, key=lambda finding: order.index(finding.nodes[0]))

    def _divergence(
        self, diverging: list[TensorDiff], earlier: list[TensorDiff], before: float, gradual: bool
    ) -> Finding:
        tensor = diverging[0]
        how = "gradual drift" if gradual else "a sudden jump"
        finding = self._finding(tensor, f"First divergence at {tensor.name}, {how}")
        lead = f"{counted(len(earlier), 'tensor')} before it agreed, to {figure(before)}" if earlier else ""
        spread = f"{counted(len(diverging) - 1, 'later one')} differed too" if len(diverging) > 1 else ""
        finding.shape = "; ".join(filter(None, (finding.shape, lead, spread)))
        coarser = None if self.tolerance or tensor.not_finite else explaining(tensor.error or 0.0)
        if coarser not in (None, "float32", self.precision) and self.precision == "float32":
            finding.next_step = f"If one side rounds to {coarser} inside, say so with --precision {coarser}. "
        finding.next_step += "`layerdiff check TRACE --model M` finds which side is wrong, and why."
        return finding

    def _finding(self, tensor: TensorDiff, title: str) -> Finding:
        if tensor.not_finite:
            title += f": {counted(tensor.not_finite, 'value')} NaN or infinite"
        elif tensor.relation:
            title += f": in {self.first.letter} it is {tensor.relation}"
        shape = f"L2 {figure(tensor.l2 or 0, 3)}, L∞ {figure(tensor.linf or 0, 3)}"
        if place := tensor.first_mismatch:
            shape += f"; first mismatch at {place.index}, {place.first:.6g} against {place.second:.6g}"
        error = math.nan if tensor.not_finite else tensor.error  # which is that of the finite values
        return Finding(
            title, nodes=[tensor.name], evidence_node=tensor.name, error=error, noise=tensor.limit, shape=shape
        )

    def _is_cut(self, name: str) -> bool:
        return any(side.records[name][0].attributes.get("cut") for side in (self.first, self.second))

    def _step(self, name: str) -> float:
        return sum(side.records[name][0].step for side in (self.first, self.second))

    def _align(self, name: str, as_sets: bool) -> Aligned | None:
        aligned = align(name, self.first, self.second)
        if aligned is None or not as_sets:
            return aligned
        size = math.prod(aligned.shape)
        sets = [np.sort(read(0, size).reshape(-1, aligned.width)) for read in (aligned.first, aligned.second)]
        return Aligned.of(sets[0], sets[1], aligned.positions, aligned.partial)

    def _measure(self, name: str, as_sets: bool = False) -> Measures | None:
        aligned = self._align(name, as_sets)
        return measure(aligned, self.tolerance) if aligned else None

    def _judge(self, name: str, found: Measures | None, limits: Limits, as_sets: bool = False) -> TensorDiff:
        first, second = records = self.first.records[name][0], self.second.records[name][0]
        labels, shapes = [each.name for each in records], [list(each.shape) for each in records]
        if found is None:
            comparable = first.shape and first.shape != second.shape and first.size == second.size <= MOST_VALUES
            relation = find_relation(first.load(), second.load(), first.shape[-1], limits.current) if comparable else ""
            return TensorDiff(name, labels, shapes, "shape mismatch", relation=relation)
        if found.partial:
            self._partial.append(name)
        limit = limits.allowed(found, self._step(name))
        agrees = not found.mismatches if self.tolerance else within(found, limit)
        tensor = TensorDiff(
            *(name, labels, shapes, "agrees" if agrees else "diverges", found.error, None if self.tolerance else limit),
            *(found.l2, found.linf, found.mean_difference, found.spreads, found.not_finite, found.mismatches),
        )
        if not agrees and (aligned := self._align(name, as_sets)):
            # The worst value always counts, so that there is a first one.
            tolerance = self.tolerance or Tolerance(min(limit * found.typical, found.linf / 2), 0.0)
            tensor.first_mismatch = first_mismatch(aligned, tolerance)
            if not found.not_finite and self._searches < _MOST_RELATIONS:
                self._searches += 1
                tensor.relation = _relation(aligned, limit)
        return tensor

    def _reorders_heads(self, names: list[str], limits: Limits) -> bool:
        """Engines may permute Q and K alike, which changes nothing after the scores."""
        first = next((name for name in names if node_role(name) in _ROTATED), None)
        later = names[names.index(first) :] if first else []
        after = next((name for name in later if node_role(name) in ("attn", "attn_out", "attn_residual", "out")), None)
        if first is None or after is None:
            return False
        trial = Pair(self.first, self.second, self.precision, self.tolerance)
        turned, result = (trial._judge(name, trial._measure(name), limits) for name in (first, after))
        if turned.status != "diverges" or result.status != "agrees":
            return False
        return turned.relation == PERMUTED_COLUMNS or self._is_cut(first)


def _is_sparse(names: list[str]) -> bool:
    """Whether the tensors are few, or nodes that pass over most of the layers."""
    layers = {key[0] for key in map(execution_key, names) if key and 0 <= key[0] < 1 << 30}
    return len(names) <= _SPARSE or 2 * len(layers) <= max(layers, default=-1)


def _relation(aligned: Aligned, limit: float) -> str:
    size = math.prod(aligned.shape)
    count = size if size <= MOST_VALUES else MOST_VALUES // aligned.width * aligned.width or MOST_VALUES
    width = min(aligned.width, count)
    first, second = (
        read(0, count).reshape(aligned.shape if count == size else (-1, width))
        for read in (aligned.first, aligned.second)
    )
    return find_relation(first, second, width, limit)
