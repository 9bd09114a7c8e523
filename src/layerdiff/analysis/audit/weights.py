"""Judges the paired tensors of two files, and groups what is wrong into findings."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from layerdiff.analysis.audit.findings import file_finding, read_off
from layerdiff.analysis.audit.pairing import Pair
from layerdiff.analysis.audit.tensor_causes import describe_damage, explain_tensor
from layerdiff.analysis.audit.tensors import Comparison, compare_blocks, compare_tensor
from layerdiff.finding import Cause, Finding
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.report.text import counted, shortened
from layerdiff.weights.stacks import stack_name

# Buffers that old checkpoints saved, and RoPE's factors, which are compared as a setting.
_NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".inv_freq", "rope_freqs.weight", "_long.weight", "_short.weight")
_FIRST_VALUES = 256


@dataclass(frozen=True)
class _Defect:
    pair: Pair
    cause: Cause | None
    comparison: Comparison | None = None
    shape: str = ""


def compare_pairs(pairs: list[Pair]) -> list[Comparison | None]:
    """None where a side is missing or of another shape."""
    return [compare_blocks(pair.blocks(), pair.types) if pair.comparable else None for pair in pairs]


class WeightAudit:
    """Call `judge` for each pair and its comparison, then ask for the findings."""

    def __init__(self, converted: Model, original: Model, pairs: list[Pair]) -> None:
        self.converted = converted
        self.original = original
        self.pairs = pairs
        self.compared: list[tuple[Pair, Comparison]] = []
        self._defects: list[_Defect] = []

    def judge(self, pair: Pair, comparison: Comparison | None) -> None:
        if not pair.converted or not pair.original:
            self._judge_single(pair)
        elif comparison is None:
            self._defects.append(_Defect(pair, self._misshapen(pair)))
        else:
            self.compared.append((pair, comparison))
            if not comparison.agrees:
                actual = pair.actual()
                cause = self._explain(pair, actual, pair.expected())
                self._defects.append(_Defect(pair, cause, comparison, describe_damage(actual, comparison)))

    def findings(self) -> list[Finding]:
        groups: dict[object, list[_Defect]] = defaultdict(list)
        for defect in self._defects:
            cause = defect.cause
            groups[cause and (cause.id, f"{cause.params.get('factor', 0):.2g}")].append(defect)
        return [self._finding(defects) for defects in groups.values()] + self._unread()

    def _judge_single(self, pair: Pair) -> None:
        if pair.is_bias and not (pair.actual() if pair.converted else pair.expected()).any():
            return  # a bias of zeros is the same as none
        if pair.converted:
            cause = read_off("bias.other", "is not in the original", "no such tensor", "leave it out")
        else:
            fault = "bias.missing" if pair.is_bias else "weight_source.missing"
            cause = read_off(
                fault, "of the original is missing", "the tensor", "add it to the converter's map of names"
            )
        self._defects.append(_Defect(pair, cause))

    def _misshapen(self, pair: Pair) -> Cause:
        assert pair.converted
        assert pair.original
        found, needed = list(pair.converted.weight.shape), list(pair.original.weight.shape)
        does, needs = f"has shape {found}, not {needed}", f"shape {needed}"
        cause = (
            self._explain(pair, pair.actual(), pair.expected()) if pair.converted.size == pair.original.size else None
        )
        return cause or read_off("weight_layout.shape", does, needs, "write it with the original's shape")

    def _explain(self, pair: Pair, actual: Array, expected: Array) -> Cause | None:
        def others() -> Iterator[tuple[str, Array]]:
            start = actual.reshape(-1)[:_FIRST_VALUES]
            for other, name, size, first in self._candidates:
                fits = other is not pair and size >= actual.size
                if fits and compare_tensor(start[: first.size], first, pair.types).agrees:
                    yield name, other.expected()

        cause = explain_tensor(
            actual, expected, pair.types, is_bias=pair.is_bias, rotary_head_size=pair.head_size, others=others
        )
        table = self.converted.graph["embed"].operation.weights().get("table")
        if cause and table and "source" in cause.params and pair.nodes == ["logits"] and pair.name == table.name:
            does = "also serves as the output head, though the original has a head of its own"
            return replace(
                cause, id="weight_source.tied_head", engine_does=does, fix="write the original's output head"
            )
        return cause

    @cached_property
    def _candidates(self) -> list[tuple[Pair, str, int, Array]]:
        """The name, the size and the first values of each original tensor, to find a mix-up without reading all."""
        sides = [(pair, pair.original) for pair in self.pairs if pair.original]
        firsts = [pair.expected() if len(side.weight.shape) == 1 else next(side.blocks(1)) for pair, side in sides]
        return [
            (pair, side.weight.name, side.size, first.flatten()[:_FIRST_VALUES].copy())
            for (pair, side), first in zip(sides, firsts, strict=True)
        ]

    def _finding(self, defects: list[_Defect]) -> Finding:
        first, cause = defects[0], defects[0].cause
        title = f"{first.pair.name} {cause.engine_does if cause else 'differs by more than its type explains'}"
        if len(defects) > 1:
            title += f"; likewise {shortened((defect.pair.name for defect in defects[1:]), 2)}"
        nodes = sorted(
            (node for each in defects for node in each.pair.nodes), key=self.original.graph.order.__getitem__
        )
        if cause:
            cause = replace(cause, params=cause.params | {"tensors": [defect.pair.name for defect in defects]})
        finding = file_finding(title, cause, nodes, self.converted.graph.layers)
        finding.shape = first.shape
        if first.comparison:
            finding.evidence_node = first.pair.nodes[0]
            finding.error, finding.noise = first.comparison.error, first.comparison.noise
        if not cause and 2 * len(defects) > len(self.pairs):
            finding.next_step = "Most tensors differ. Check that --original is the checkpoint that was converted."
        return finding

    def _unread(self) -> list[Finding]:
        """Tensors that no operation reads. llama.cpp refuses a file that has any."""
        if self.converted.traced and not self.original.traced:  # transformers reads some under other names
            return []
        read = {weight.name for node in self.converted.graph for weight in node.operation.weights().values()}
        read |= set(map(stack_name, read))
        carried = self.original.store.tensors.keys() - {
            weight.name for node in self.original.graph for weight in node.operation.weights().values()
        }
        names = [name for name in self.converted.store.tensors if name not in read and name not in carried]
        names = [name for name in names if not name.endswith(_NOT_WEIGHTS)]
        # Too few layers, or another architecture, leave tensors over, and are findings already.
        if not names or self.original.graph.nodes.keys() - self.converted.graph.nodes.keys():
            return []
        does = f"has {counted(len(names), 'tensor')} that nothing reads: {shortened(names, 3)}"
        cause = read_off("weight_source.extra", does, "no such tensor", "rename or remove them", tensors=names)
        return [file_finding(f"The file {does}", cause)]
